"""A job with replicas, the same training without faults, and servers that fail and come back."""

import functools
import itertools
import os
import time

import grpc
import torch
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from torch import nn

import farstep
from reference import assert_equal, whole_state
from servers import CHUNK, PATIENCE, Server, addresses

SIZES = (CHUNK + 300, 50_000, 7, 90_000, 40_000, 60_000)
TRAINING = {"lr": 1e-3, "weight_decay": 0.01, "max_grad_norm": 1.0}
REPLICATED = {"job": "run", "replicas": 2, "failover": 0.5, "timeout": PATIENCE}
_NETWORK = f"127.{1 + os.getpid() // 256 % 254}.{os.getpid() % 256}"
_hosts = itertools.cycle(range(1, 255))


class Layer(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter((torch.arange(size) % 61 - 30).bfloat16() / 32)

    def forward(self, factor):
        term = (self.weight * self.weight * factor).sum()
        return factor * (1 + self.weight[-1].detach() / 8), term


class Model(nn.ModuleList):
    """Its gradients depend on all its weights, but on no sum, whose order could vary."""

    def __init__(self, sizes=SIZES):
        super().__init__(map(Layer, sizes))

    def forward(self, step, fault=None):
        factor, terms = torch.tensor(step % 4 - 1.5).bfloat16(), []
        for layer in self:
            factor, term = layer(factor)
            terms.append(term)
        if fault:
            terms[0].register_hook(lambda _: fault())
        return sum(terms)


class Run:
    """Without `servers` it is embedded. `user_state` counts its steps."""

    def __init__(self, servers=None, model=None, overlap=False, **options):
        self.model = model or Model()
        if servers:
            options = {"servers": servers, **REPLICATED, **options}
        self.optimizer = farstep.AdamW(self.model.named_parameters(), **TRAINING, **options)
        if overlap:
            farstep.overlap(self.model, self.optimizer)

    @property
    def steps(self):
        return int(self.optimizer.user_state or 0)

    def train(self, steps=1, fault=None, shift=0):
        """`fault` runs within backward, before the last gradient."""
        for _ in range(steps):
            self.model(self.steps + shift, fault).backward()
            self.optimizer.user_state = b"%d" % (self.steps + 1)
            self.optimizer.step()
            self.optimizer.zero_grad()

    def rebuild(self, servers):
        """Trains until these are the job's servers, and every chunk is on two of them."""
        deadline = time.monotonic() + PATIENCE
        while not is_redundant_on(servers):
            assert time.monotonic() < deadline, "gave up waiting for the second copies"
            self.train()
        assert sorted(self.optimizer.servers) == sorted(servers)

    def state(self):
        self.optimizer.synchronize()
        return dict(self.model.state_dict()), whole_state(self.optimizer)

    def assert_undisturbed(self):
        twin = Run()
        with twin.optimizer:
            twin.train(self.steps)
            assert_equal(self.state(), twin.state())


def _channel(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


@functools.cache
def _describe_reply(address):
    with _channel(address) as channel:
        pool = DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
        return GetMessageClass(pool.FindMessageTypeByName("farstep.v1.DescribeReply"))


def is_redundant_on(servers):
    """Whether each says that just these have the job, and that no chunk has a single copy."""
    for address in servers:
        with _channel(address) as channel:
            reply = channel.unary_unary("/farstep.v1.Optimizer/Describe")(b"", PATIENCE)
        jobs = _describe_reply(address).FromString(reply).jobs
        if not jobs or jobs[0].unreplicated_bytes:
            return False
        members = jobs[0].view.members
        live = {index: each.address for index, each in enumerate(members) if not each.given_up}
        used = {index for pair in jobs[0].pairs for index in (pair.primary, pair.backup)}
        if sorted(live.values()) != sorted(servers) or used != live.keys():
            return False
    return True


class Cluster(list):
    """Each server has a loopback address of its own.

    A job keeps looking for the servers that it has lost, and must not find another test's there.
    """

    def start(self, count, *flags, **options):
        """Returns the new servers' addresses."""
        self._start = functools.partial(Server, *flags, **options)
        for _ in range(count):
            self.append(self._start(listen=f"{_NETWORK}.{next(_hosts)}:0"))
        return addresses(self[-count:])

    def restart(self, index):
        self[index] = self._start(listen=self[index].address)
