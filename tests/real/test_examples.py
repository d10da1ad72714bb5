import pytest

from tests.gateway.helpers import ROOT
from tests.real.conftest import program, run


@pytest.mark.real
@pytest.mark.timeout(600)
def test_the_github_workflow_is_valid():
    run(program("actionlint", "actionlint"), ROOT / "examples/ci/github-actions.yml")
