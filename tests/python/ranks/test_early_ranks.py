"""Several ranks with early weights, against PyTorch in one process."""

from launch import launch
from torch.distributed.device_mesh import init_device_mesh
from training import Twin, layouts_of, network, optimizer_for, sharded, train


def trains_as_the_twin(rank, shard):
    model = network()
    twin = Twin(model)
    if shard:
        model = sharded(model, init_device_mesh("cpu", (2,)))
    with optimizer_for(model, overlap=True, early_weights=True) as optimizer:
        train(model, optimizer, twin, rank, 2)
        twin.assert_matches(optimizer)


# The servers sum the gradients of two nodes, and get each chunk of one node's in pieces.
@layouts_of((1, 1), (2,))
def test_they_train_as_pytorch_does(rank_servers, nodes):
    outcomes = launch(trains_as_the_twin, nodes, rank_servers, options={"shard": len(nodes) == 1})
    assert not any(outcome.error for outcome in outcomes.values()), outcomes
