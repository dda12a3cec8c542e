"""GLM-5.2 in NVFP4, at full size."""

from glm_server.checkpoint.local import open_model
from glm_server.machine.gpus import usable_bytes_of
from glm_server.planning.budget import Workload
from glm_server.planning.plan import make_plan
from glm_server.planning.weights import weights_of


def test_it_stays_packed_and_fits_from_six_cards(hollow_nvfp4):
    model, card = open_model(hollow_nvfp4), usable_bytes_of(96 << 30)
    # Half a byte for each weight, a byte for each 16 of them, and four for each matrix.
    matrix = 2048 * 6144 * 9 // 16 + 4
    assert weights_of(model, 1, range(78), 2, True).experts == 75 * 256 * 3 * matrix
    plans = {count: make_plan(model, [card] * count, Workload()) for count in (4, 6, 8)}
    assert [plan.fits for plan in plans.values()] == [False, True, True]
    assert (plans[6].tp, plans[8].tp) == (6, 8)
