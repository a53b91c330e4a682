import pytest
import torch

from support import check

LOWEST = torch.finfo(torch.float32).min


def attend(query, key, value, sinks, mask):
    scores = query @ key.mT * 0.25
    scores = scores if mask is None else scores + (mask if mask.is_floating_point() else hiding(mask))
    logits = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*query.shape[:3], 1)], -1)
    return (logits - logits.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ value


def hiding(visible):
    return torch.where(visible, torch.tensor(0.0), LOWEST)


def arguments(queries, keys):
    return (
        torch.randn(2, 3, queries, 8),
        torch.randn(2, 3, keys, 8),
        torch.randn(2, 3, keys, 8),
        torch.randn(3) + 4,
    )


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kind", ["none", "visible", "added"])
def test_scores_stay_on_chip_and_a_row_that_sees_nothing_is_zero(kind, dynamic):
    visible = torch.rand(2, 1, 70, 130) < 0.5
    visible[0, :, 3] = False
    mask = {"none": None, "visible": visible, "added": hiding(visible)[0, 0]}[kind]
    summary = check(attend, *arguments(70, 130), mask, dynamic=dynamic)
    assert summary["hbm_write_bytes"] < 2 * 3 * 70 * 130 * 4


def test_other_slices_of_the_probabilities_are_left_alone():
    def first_dropped(query, key, value, sinks):
        logits = torch.cat([query @ key.mT, sinks.view(1, -1, 1, 1).expand(2, 3, 4, 1)], -1)
        return logits.softmax(-1)[..., 1:] @ value

    check(first_dropped, *arguments(4, 128))
