"""Learning from a confirmed question, by passive-aggressive updates with the chain as latent label.

A lesson holds the changes of weight that it caused, and the model is the sum of its lessons. So a
replica trains nothing when it starts, and erasing a lesson erases exactly what it taught.
"""

from collections import ChainMap, Counter
from collections.abc import Callable, Mapping

from covey.agents.memory.chains import Chain
from covey.agents.memory.questions import NO_ANSWER, QuestionReader

# How far the right reading should lead every wrong one, and "no answer".
MARGIN = 1.0
# The most that one update moves a weight, so that one mistaken confirmation does limited harm.
MAX_UPDATE = 0.6
ROUNDS = 4
# What a perfect overlap with the answers is worth, beside the wording, in choosing the chain.
OVERLAP = 4.0


def learn(
    reader_with: Callable[[Mapping[str, float]], QuestionReader],
    weights: dict[str, float],
    start: int,
    answers: set[int],
    hops: int,
) -> tuple[Chain, dict[str, float]]:
    """The chain that the question meant, or () if none reaches the answers, and the changes."""
    updated: dict[str, float] = {}
    current = ChainMap(updated, weights)
    reader = reader_with(weights)
    overlaps: dict[Chain, float] = {}
    for chain in reader.chains.reaching(answers, hops):
        ends = set(reader.chains.ends(chain).tolist()) - ({start} - answers)
        overlaps[chain] = 2 * len(ends & answers) / (len(ends) + len(answers))
    # The answers given may be only some of them, so a chain that gives more stays in the running.
    likely = sorted(overlaps, key=lambda chain: (-overlaps[chain], len(chain)))[:12]
    likely += [each.chain for each in reader.read()[:3] if each.chain in overlaps]
    meant: Chain = ()
    for _ in range(ROUNDS):
        if not (readings := reader.read(among=[meant] if meant else likely)):
            break
        right = max(readings, key=lambda each: each.score + OVERLAP * overlaps[each.chain])
        meant, difference, rival = right.chain, Counter(right.features), NO_ANSWER
        wrong = next((each for each in reader.read() if each.chain != meant), None)
        if wrong and wrong.score > NO_ANSWER:
            difference.subtract(wrong.features)
            rival = wrong.score
        loss = max(MARGIN - (right.score - rival), 0.2 * (not right.is_sound))
        if loss < 0.01:
            break
        size = min(MAX_UPDATE, loss / sum(count**2 for count in difference.values()))
        for feature, count in difference.items():
            if count:
                updated[feature] = current.get(feature, 0) + size * count
        reader = reader_with(current)
    return meant, {name: value - weights.get(name, 0) for name, value in updated.items()}
