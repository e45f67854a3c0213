import pytest
import torch

import dispatchdbg
from tests import training


@pytest.mark.parametrize("options", [{}, {"fused": True, "scaled": True}], ids=str)
def test_the_history_is_what_the_program_saw(path, options):
    training.assert_history_is_what_the_program_saw(path, "cuda", **options)


def test_a_sentinel_is_followed_through_its_upload(path):
    training.assert_sentinel_is_found(path, "cuda")


def test_the_weights_of_an_rnn_share_one_buffer(path):
    model = torch.nn.GRU(4, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with dispatchdbg.trace(path):
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.randn(3, 2, 4, device="cuda"))[0].sum().backward()
            optimizer.step()
    rows = training.rows_of(path)
    for name, parameter in model.named_parameters():
        assert rows[3, "parameter", name]["max"] == parameter.max().item()
    assert not [note for note in dispatchdbg.bisect(path, replay=False).notes if "weight" in note]
