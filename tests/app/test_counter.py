"""The counting rules of docs/planning.md, one operator at a time."""

import os

import pytest
import torch
import torch.nn.functional as F

from fp8lightning.app.errors import UserError
from fp8lightning.app.planning.counter import counting

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def work_of(function):
    with counting() as counter:
        result = function()
    return counter.work, result


def test_an_operator_moves_its_inputs_and_outputs_and_a_view_nothing():
    x = torch.empty(64, 64)
    work, result = work_of(lambda: (x.t()[:32] + x[:32]).to(BF16).zero_())
    assert result.shape == (32, 64) and result.dtype == BF16
    assert work.launches == {"add": 1, "_to_copy": 1, "zero_": 1}
    assert work.moved_bytes == {"add": 3 * 8192, "_to_copy": 8192 + 4096, "zero_": 4096}


def test_small_tensors_keep_their_values_and_large_ones_are_not_written():
    small, large = torch.ones(4), torch.ones(4096)
    work_of(lambda: (small.add_(1), large.add_(1)))
    assert small.eq(2).all() and large.eq(1).all()


@pytest.mark.parametrize("size", [16, 256])
@pytest.mark.parametrize("name", ["scaled_mm", "scaled_addmm", "scaled_addmm_"])
def test_fp8_matmuls_are_flops_and_no_bytes(name, size):
    if not hasattr(torch, f"_{name}"):
        pytest.skip(f"this torch has no {name}")
    a, b = torch.empty(size, 2 * size, dtype=FP8), torch.empty(size, 2 * size, dtype=FP8).t()
    total, scaling = torch.empty(size, size), (torch.ones(()), F.ScalingType.TensorWise) * 2
    operands = (a, b) if name == "scaled_mm" else (total, a, b)
    work, result = work_of(lambda: getattr(F, name)(*operands, *scaling))
    assert result.shape == (size, size) and (result is total) == name.endswith("_")
    assert work.flops == {"fp8": 4 * size**3}
    assert (work.launches.total(), work.moved_bytes.total()) == (1, 0)


def test_a_grouped_matmul_counts_each_row_once():
    x, experts = torch.empty(128, 64, dtype=BF16), torch.empty(4, 64, 32, dtype=BF16)
    ends = torch.tensor([32, 64, 96, 128], dtype=torch.int32)
    work, _ = work_of(lambda: F.grouped_mm(x, experts, offs=ends))
    assert work.flops == {"bf16": 2 * 128 * 64 * 32} and not work.moved_bytes.total()


def test_a_sparse_update_moves_its_rows_alone():
    table, rows, ids = torch.empty(10**4, 64), torch.empty(2048, 64), torch.empty(2048, dtype=torch.long)

    def update():
        ordered, _ = ids.sort()
        places = torch.searchsorted(ordered, ids)
        torch._assert_async(torch.zeros((), dtype=torch.bool))  # values mean nothing here, so it cannot fail
        return table.index_add_(0, places, rows)

    work, result = work_of(update)
    assert result is table and work.moved_bytes["index_add_"] == 3 * rows.nbytes
    assert work.moved_bytes["sort"] == work.moved_bytes["searchsorted"] == 3 * ids.nbytes
    assert work.launches["_assert_async"] == 1


@pytest.mark.parametrize(("dropout", "value_size"), [(0.0, 64), (0.1, 64), (0.0, 32)])
def test_attention_stores_no_scores(dropout, value_size):
    query, value = torch.empty(1, 2, 4096, 64, dtype=BF16), torch.empty(1, 2, 4096, value_size, dtype=BF16)
    with counting() as counter:
        output = F.scaled_dot_product_attention(query, query, value, dropout_p=dropout, is_causal=True)
    assert output.shape == value.shape and max(counter.memory.usage()) < 4 * query.nbytes
    assert counter.work.flops == {"attention": 2 * query.numel() * 4096}


def test_memory_follows_frees_and_resizes_beyond_what_the_machine_has():
    huge = 2 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with counting() as counter:
        kept = torch.zeros(4096, dtype=torch.uint8)
        torch.zeros(huge, dtype=torch.uint8).view(2, -1)
        kept.untyped_storage().resize_(0)
    assert counter.memory.usage() == [0, 4096, 4096 + huge, 4096, 0]


def test_a_shape_that_depends_on_the_data_is_refused_and_torch_is_left_as_it_was():
    before = F.dropout, F.scaled_dot_product_attention, torch.UntypedStorage.resize_
    with pytest.raises(UserError, match=r"nonzero.* depends on the data"):
        work_of(torch.empty(4096).nonzero)
    assert before == (F.dropout, F.scaled_dot_product_attention, torch.UntypedStorage.resize_)
