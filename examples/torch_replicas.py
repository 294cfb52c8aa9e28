"""A PyTorch loop over local replicas, which ends with the same weights on any layout.

poprun-rs --num-instances 1 --num-replicas 4 python torch_replicas.py
poprun-rs --num-instances 2 --num-replicas 4 python torch_replicas.py
poprun-rs --num-instances 4 --num-replicas 4 python torch_replicas.py
"""

import hashlib

import torch
from popdist.shard import TrainingOrder
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

import popdist

SAMPLES, BATCH_SIZE, EPOCHS = 1000, 16, 3


def gradient(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    """Of the summed loss, so that a replica with no samples contributes zero."""
    loss = nn.functional.cross_entropy(model(inputs), labels, reduction="sum")
    return parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))


def main() -> None:
    # PyTorch's kernels round differently with another thread count, which the layout would set.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    inputs = torch.randn(SAMPLES, 20)
    labels = (inputs @ torch.randn(20, 4)).argmax(dim=1)
    model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 4))
    parameters = list(model.parameters())
    optimizer = torch.optim.Adam(parameters, lr=0.01)

    order = TrainingOrder(SAMPLES, BATCH_SIZE, seed=0)
    for step in range(EPOCHS * order.steps_per_epoch):
        rows = []
        for replica, batch in zip(order.replicas, order.batches(step), strict=True):
            # Dropout must follow the replica, and not the process that happens to run it.
            torch.manual_seed(step * popdist.getNumTotalReplicas() + replica)
            rows.append(gradient(model, inputs[batch], labels[batch]))
        total = popdist.all_reduce_replicas(torch.stack(rows).numpy())
        mean = torch.from_numpy(total) / order.samples_in_step(step)
        parts = mean.split_with_sizes([parameter.numel() for parameter in parameters])
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.grad = part.view_as(parameter)
        optimizer.step()

    if popdist.getInstanceIndex() == 0:
        accuracy = (model.eval()(inputs).argmax(dim=1) == labels).float().mean()
        weights = parameters_to_vector(parameters).detach().numpy().tobytes()
        print(f"accuracy {accuracy:.3f} weights {hashlib.sha256(weights).hexdigest()}")


if __name__ == "__main__":
    main()
