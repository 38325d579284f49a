import pytest

from tests.support.fake_engine import Rig
from tokenloom.protocol.engine.outputs import FinishDetails
from tokenloom.protocol.engine.reports import Speed
from tokenloom.worker.scheduling.cost_model import CostModel
from tokenloom.worker.scheduling.rows import Span
from tokenloom.worker.sequence import Sequence
from tokenloom.worker.speculation.ngram import NgramProposer
from tokenloom.worker.speculation.planner import Planner
from tokenloom.worker.speculation.proposer import Offer, Proposer

SPEED = Speed(step=0.009, row=0.002)
SEEDED = {"seed": 3, "max_new_tokens": 40}


class Oracle(Proposer):
    """Knows the answer, but is wrong about every seventh token."""

    name, most_tokens = "oracle", 4

    def __init__(self, answer):
        self._guesses = [token + (n % 7 == 6) for n, token in enumerate(answer)] + [0] * 4

    def propose(self, lengths):
        return {r: self._guesses[r.generated :][:length] for r, length in lengths.items()}


class Endless(Sequence):
    tokens_left = 1000


@pytest.fixture(scope="module")
def answer():
    return Rig().add("a", **SEEDED).run().tokens("a")


def test_accepted_tokens_share_a_step_and_are_counted(answer):
    rig = Rig(proposer=Oracle(answer)).add("a", **SEEDED).run()
    *running, last = rig.rows["a"]
    assert rig.tokens("a") == answer
    assert [len(row.output_ids) for row in rig.rows["a"]][:5] == [1, 5, 1, 5, 2]
    assert last.spec_verify_ct == len(rig.backend.batches) - 1
    assert last.accept_draft_tokens == pytest.approx(39 / last.spec_verify_ct - 1)
    assert not any(row.accept_draft_tokens for row in running)


def test_a_stop_token_in_the_middle_of_an_accepted_run_ends_it(answer):
    rig = Rig(proposer=Oracle(answer), cache="cells")
    rig.add("a", stop_token_ids=[answer[3]], **SEEDED).run()
    assert (rig.tokens("a"), len(rig.backend.batches)) == (answer[:4], 2)
    assert rig.finish("a") == FinishDetails("stop", matched=answer[3]) and rig.memory.used == 3 + 3


def test_drafts_are_verified_beside_plain_and_prompt_rows(answer):
    rig = Rig(proposer=Oracle(answer)).add("drafting", **SEEDED).add("plain", max_new_tokens=2)
    rig.step()
    rig.add("prompt", [5] * 20).step()
    assert rig.backend.batches[1].slots == [0] * 5 + [1] + [2] * 20


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1, 2, 3, 4, 5, 1, 2], [3, 4, 5, 1]),
        ([9, 1, 2, 3, 4, 4, 4, 8, 1, 2, 7, 9, 1, 2], [3, 4, 4, 4]),  # the longer match
        ([1, 2, 3, 5, 1, 2, 7, 8, 9, 6, 1, 2], [7, 8, 9, 6]),  # the later one
        ([5, 6, 5, 6], [5, 6, 5, 6]),
        ([1, 2, 3, 2], None),
        ([256, 512, 0, 7, 1, 2], None),  # the same bytes, but not on a token's boundary
    ],
)
def test_ngram_drafts(tokens, draft):
    proposer, request = NgramProposer(), Sequence(tokens)
    assert (proposer.offer(request, 4) and proposer.propose({request: 4})[request]) == draft


def planned(streams, *verdicts, token_seconds=0.0, start_up=0.0, uneven=0.0):
    """The draft lengths for requests that have each had these many of 4 tokens accepted."""
    planner, offers = Planner((0.7,)), {}
    for accepted in verdicts:
        request = Endless([])
        offers[request] = Offer([0] * 8, start_up)
        for _ in range(30):
            planner.record(request, [0] * 4, accepted)
    lengths = planner.choose(offers, streams, 100, SPEED, token_seconds, uneven)
    return [lengths.get(request, 0) for request in offers]


def test_each_request_drafts_by_its_own_acceptance():
    sure, unsure, hopeless = planned(3, 4, 3, 0)
    assert sure > unsure > hopeless == 0


def test_drafts_shrink_to_nothing_as_rows_or_drafting_get_dear():
    assert planned(1, 3) > planned(4, 3) > planned(32, 3) == [0]
    assert planned(1, 3, token_seconds=0.01) == planned(1, 3, start_up=5) == [0]
    assert Planner.could_pay(8, SPEED) and not Planner.could_pay(64, SPEED)


def test_unequal_drafts_stop_where_they_make_every_row_read_every_cell():
    def uneven(cells, own_attention=False):
        costs = CostModel(SPEED, 0.1, cells_per_row=1000, own_attention=own_attention)
        return costs.uneven_row_seconds([Span(None, end - 1, end, 1) for end in cells])

    assert uneven([4000]) == uneven([4000] * 3, own_attention=True) == 0
    assert planned(3, 4, uneven=uneven([20] * 3)) == planned(3, 4) != [0]
    assert planned(3, 4, uneven=uneven([4000] * 3)) == [0]
    assert planned(3, 4, 4, 4, uneven=uneven([4000] * 3)) == planned(3, 4, 4, 4) != [0] * 3


@pytest.mark.parametrize(("surcharge", "least", "most"), [(0, 0.9, 1), (0.2, 0.001, 0.05)])
def test_drafts_stop_where_their_steps_turn_out_dear_and_are_tried_again(surcharge, least, most):
    speed = Speed(step=0.009, row=0.0002)
    costs, planner, drafted = CostModel(speed, 0.1, cells_per_row=1e9), Planner((0.7,)), []
    offers = {Endless([]): Offer([0] * 4)}
    for _ in range(3000):
        rows = sum(planner.choose(offers, 1, 100, speed, 0, 0, costs.draft_seconds).values())
        costs.record(
            1 + rows, False, 0.009 + 0.0002 * (1 + rows) + surcharge * bool(rows), bool(rows)
        )
        drafted.append(bool(rows))
    assert least <= sum(drafted[1000:]) / 2000 <= most
