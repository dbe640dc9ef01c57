from tests.matrix import cases
from tests.support import ROOT, run_python


@cases(
    "workload,faults,mode",
    [("curriculum", 11, "NextStep")],
    [("normalised", 3, "SameStep"), ("doom", 3, "NextStep")],
)
def test_faults_change_no_result_and_leave_nothing(workload, faults, mode):
    result = run_python("-m", "tests.chaos", workload, "--faults", faults, "--mode", mode, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    assert int(result.stdout.partition("ok: ")[2].split()[0]) >= faults
    assert ("healed from a copy" in result.stdout) == (workload != "doom")
