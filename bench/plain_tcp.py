"""One plain TCP connection's time for so many bytes. As a program, it is the far end."""

import socket
import struct
import time

PORT = 7071
BLOCK = 4 << 20
ORDER = struct.Struct("<qq")  # The bytes to take, and then those to send.


def _send(connection: socket.socket, count: int, block: memoryview) -> None:
    for done in range(0, count, BLOCK):
        connection.sendall(block[: count - done])


def _receive(connection: socket.socket, count: int, block: memoryview) -> None:
    while count:
        if not (received := connection.recv_into(block[:count])):
            raise ConnectionError("the other end has hung up")
        count -= received


def exchange(connection: socket.socket, out: int, back: int) -> float:
    block = memoryview(bytearray(BLOCK))
    start = time.perf_counter()
    connection.sendall(ORDER.pack(out, back))
    _send(connection, out, block)
    _receive(connection, back, block)
    return time.perf_counter() - start


def main() -> None:
    block = memoryview(bytearray(BLOCK))
    with socket.create_server(("", PORT)) as listener:
        print("ready", flush=True)
        connection, _ = listener.accept()
        while order := connection.recv(ORDER.size, socket.MSG_WAITALL):
            out, back = ORDER.unpack(order)
            _receive(connection, out, block)
            _send(connection, back, block)


if __name__ == "__main__":
    main()
