"""Seeds in a joint graph, before it is cut into forward and backward."""

from torch.fx import GraphModule
from torch.utils.checkpoint import CheckpointPolicy

from .primitives import draw_seed


def keep_seeds(joint: GraphModule) -> None:
    """Have each seed drawn once and saved, so that a recomputed dropout has the mask of the first.

    The seeds are numbered too: PyTorch's partitioner merges equal calls of any op that it does not know.
    """
    for number, node in enumerate(joint.graph.find_nodes(op="call_function", target=draw_seed)):
        node.args = (number,)
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
