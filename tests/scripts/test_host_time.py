import re

import pytest
import torch

from scripts import host_time


def test_a_blocks_time_is_the_difference_between_two_depths(capsys):
    host_time.main(["--repeats=1", f"--device={'cuda' if torch.cuda.is_available() else 'cpu'}"])
    shallow, deep, block = map(int, re.findall(r": (-?\d+) us", capsys.readouterr().out))
    assert block == pytest.approx((deep - shallow) / 8, abs=1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_it_says_that_it_needs_a_gpu(capsys):
    with pytest.raises(SystemExit):
        host_time.main([])
    assert "needs a CUDA GPU" in capsys.readouterr().err
