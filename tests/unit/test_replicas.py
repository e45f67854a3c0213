"""Replicas that part, and parameters that differ across ranks on purpose."""

import pytest

import dispatchdbg
from dispatchdbg.analysis.ranks import Member
from dispatchdbg.analysis.ranks.dataflow import Dataflow
from dispatchdbg.model.findings import Conclusions
from tests import jobs

CAUSES = {
    "bypassed": ("0.weight", 0, "no collective reduced the gradient"),
    "accumulated": ("0.weight", 2, "no collective reduced the gradient"),
    "seeded": ("3.bias", 0, "no collective reduced the gradient"),
    "skipped": ("0.weight", 1, "rank 1 skipped the update that rank 0 made"),
    "skipped_last": ("0.weight", 2, "rank 1 skipped the update that rank 0 made"),
    "scheduled": ("0.weight", 1, "their hyperparameters differ"),
    "fused": ("0.weight", 2, "their hyperparameters differ"),
    "decayed": ("0.weight", 1, "rank 1 skipped the update that rank 0 made"),
    "renormalized": ("weight", 0, "aten.embedding_renorm_ is given another `indices`"),
    "clipped": ("0.weight", 0, "runs on rank 0, and not on rank 1"),
    "clipped_by_own_norm": ("0.weight", 0, "is given another `other`"),
    "subgroup": ("0.weight", 0, "is reduced apart"),
    "loaded": ("0.weight", 0, "aten.copy_ runs on rank 0, and not on rank 1"),
    "sparse": ("weight", 0, "no collective reduced the gradient"),
    "sparse_skipped": ("weight", 1, "rank 1 skipped the update that rank 0 made"),
    "sparse_scheduled": ("weight", 1, "their hyperparameters differ"),
    "sparse_by_hand": ("0.weight", 1, "rank 1 skipped the update that rank 0 made"),
    "halves_left_out": ("3.bias", 0, "no collective reduced the gradient"),
    "halves_skipped": ("0.weight", 1, "rank 1 skipped the update that rank 0 made"),
    "halves_scheduled": ("0.weight", 1, "their hyperparameters differ"),
}
NOTED = ["beside_the_wrapper", "ones_beside_the_wrapper"]
HEALTHY = [
    "local_sgd",
    "outer_steps",
    "zero_redundancy",
    "joined",
    "shards_from_one_seed",
    "best_loaded_by_one",
    "slices_of_one_broadcast",
    "pipeline_stages",
    "sharded_update",
    "local_sgd_in_halves",
    "pieces_of_one_gather",
    "sparse_table_for_each_rank",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    names = [*jobs.with_twins([*CAUSES, *NOTED, "scaled"]), *HEALTHY]
    return jobs.record_each("tests.jobs.replicas", tmp_path_factory.mktemp("replicas"), 2, names, DEV="cpu")


@pytest.mark.parametrize("name", CAUSES)
def test_the_first_parameter_its_step_and_the_cause_are_named(folder, name):
    parameter, step, cause = CAUSES[name]
    finding = jobs.assert_found_and_twin_is_not(folder, "replicas", name.removesuffix("_last"), "wrong-result", name)
    assert (finding.evidence["replicas"]["parameter"], finding.evidence["replicas"]["step"]) == (parameter, step)
    assert cause in finding.message


@pytest.mark.parametrize(("name", "count"), [("halves_left_out", 3), ("sharded_update", 0)])
def test_a_gather_completes_a_reduction_unless_the_shard_was_updated(folder, name, count):
    member = Member(dispatchdbg.load(folder / name / "rank0.arrow"), Conclusions())
    assert len(Dataflow(member).two_step_reductions) == count


def test_it_can_be_ignored(folder):
    assert not dispatchdbg.bisect(folder / "bypassed-faulty", replay=False, ignore="wrong-result").findings


def test_a_scaler_that_skips_on_one_rank(folder):
    (finding,) = dispatchdbg.bisect(folder / "scaled-faulty", replay=False).findings
    assert "part in step 1: rank 1 skipped" in finding.message
    assert not dispatchdbg.bisect(folder / "scaled", replay=False).findings


@pytest.mark.parametrize("name", NOTED)
def test_a_parameter_that_ddp_does_not_hold_gets_a_note(folder, name):
    faulty, healthy = (dispatchdbg.bisect(folder / one, replay=False) for one in (f"{name}-faulty", name))
    assert (faulty.findings, healthy.findings, healthy.notes) == ([], [], [])
    assert [note for note in faulty.notes if "part in step 0: no collective reduced the gradient" in note]


@pytest.mark.parametrize("name", HEALTHY)
def test_parameters_that_differ_on_purpose(folder, name):
    report = dispatchdbg.bisect(folder / name, replay=False)
    assert not report.findings, str(report)
