"""Tokens, and certificates that openssl makes, for servers and their clients."""

import subprocess

TOKEN = "a-token-of-some-length"
READ_TOKEN = "a-token-for-readers"


def make_files(folder):
    (folder / "token").write_text(TOKEN + "\n")
    (folder / "read token").write_text(READ_TOKEN)
    (folder / "wrong token").write_text(TOKEN[:-1] + "?")
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    for name, signer, address in (
        ("ca", None, None),
        ("other-ca", None, None),
        ("server", "ca", "127.0.0.1"),
        ("elsewhere", "ca", "127.0.0.2"),
        ("client", "ca", None),
        ("stranger", "other-ca", None),
    ):
        command = f"{request} -subj /CN={name} -keyout {name}.key -out {name}.pem"
        command += f" -CA {signer}.pem -CAkey {signer}.key" if signer else ""
        command += f" -addext subjectAltName=IP:{address}" if address else ""
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


def identity(files, name):
    return {"tls_cert": files / f"{name}.pem", "tls_key": files / f"{name}.key"}


def flags(paths):
    return [f"--{name.replace('_', '-')}={path}" for name, path in paths.items()]


def sides(files, mode):
    """The server's files and the client's."""
    server, client = {}, {}
    if "token" in mode:
        server["token_file"] = client["token_file"] = files / "token"
    if "tls" in mode:
        server |= identity(files, "server")
        client["tls_ca"] = files / "ca.pem"
    if "mutual" in mode:
        server["tls_client_ca"] = files / "ca.pem"
        client |= identity(files, "client")
    return server, client
