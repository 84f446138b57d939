"""What a comparison finds, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field

from graphtap.support.display import Shown


@dataclass(frozen=True)
class Pair:
    """A `tensor` of B, made by `node` in `layer`, and its `reference` in A.

    Errors are the norm of a difference as a share of the norm of A's tensor. `total_error` is
    between the two runs. `local_error` is what this step adds when both sides get the same values;
    between two recordings it is None.
    """

    tensor: str
    reference: str
    node: str
    layer: str
    total_error: float
    local_error: float | None = None


@dataclass(frozen=True)
class Culprit:
    """A step of B that adds more error than rounding can, under the name of the node to blame.

    `effect` is its estimated share of the error in the outputs, and `cause` says what differs, as
    far as that can be seen. Its errors are those of `pair`, where the step ends.
    """

    node: str
    layer: str
    tensor: str
    op: str
    cause: str
    effect: float
    pair: Pair

    @property
    def total_error(self) -> float:
        return self.pair.total_error

    @property
    def local_error(self) -> float | None:
        return self.pair.local_error


@dataclass(frozen=True)
class Score:
    """How far a judged tensor of B, or a part of one such as `y[:, 4:7]`, is from A's.

    `value` is by the chosen metric, and `error` is the relative error. The others are for scores of
    classes: the share of predictions with A's top class, the mean KL divergence in nats, and for a
    decoder the share of samples with A's next token.
    """

    name: str
    value: float
    error: float
    top1_agreement: float | None = None
    kl_divergence: float | None = None
    next_token_agreement: float | None = None


@dataclass(frozen=True)
class Advice:
    """A few `nodes` of A to leave in float32, and the score that is `expected` without them.

    `precision` is what B narrows them to. `expected` is from a simulation, or None if that failed.
    That is of the graph as written, whose own score is `as_written` if a default session's is much
    worse.
    """

    nodes: list[str]
    expected: float | None
    precision: str
    as_written: float | None = None


@dataclass(frozen=True)
class ComparedToken:
    """A `step` of generating from a `prompt`: the token that A chose, and the one that B would.

    Both probabilities are of A's token. `token_b` is None if B's logits hold NaN, and the texts are
    None without a tokenizer. The divergence is in nats.
    """

    prompt: int
    step: int
    token_a: int
    token_b: int | None
    text_a: str | None
    text_b: str | None
    probability_a: float
    probability_b: float
    kl_divergence: float


@dataclass
class ComparedGeneration:
    """Two decoders along A's new `tokens`. `texts` is what those say, for each prompt."""

    tokens: list[ComparedToken]
    texts: list[str | None]

    @property
    def differences(self) -> list[ComparedToken]:
        """The steps at which B would choose another token."""
        return [token for token in self.tokens if token.token_a != token.token_b]

    @property
    def first_difference(self) -> ComparedToken | None:
        """The earliest step of any prompt at which the two part."""
        return min(self.differences, key=lambda token: token.step, default=None)

    @property
    def top1_agreement(self) -> float:
        return 1 - len(self.differences) / len(self.tokens)

    @property
    def kl_divergence(self) -> float:
        """The mean over the tokens."""
        return sum(token.kl_divergence for token in self.tokens) / len(self.tokens)


@dataclass(repr=False)
class Diff(Shown):
    """The outcome of `gt.diff`. `a` and `b` are the names of the sides.

    `pairs` are in B's order of execution, and `scores` and `culprits` worst first.
    `nodes_to_exclude` holds the nodes of A that B has quantised, those best left in float first, or
    else those that must not be converted to half precision. `on` names what was judged in place of
    the outputs, and `caches` are B's outputs that only feed a next step.
    """

    a: str
    b: str
    match: bool = False
    verdict: str = ""
    culprits: list[Culprit] = field(default_factory=list)
    pairs: list[Pair] = field(default_factory=list)
    outputs: list[Pair] = field(default_factory=list)
    unpaired_a: list[str] = field(default_factory=list)
    unpaired_b: list[str] = field(default_factory=list)
    nodes_to_exclude: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    metric: str = "error"
    on: list[str] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    advice: Advice | None = None
    caches: list[str] = field(default_factory=list)
    # The folder that a repro was written to.
    repro: str | None = None
    # For decoders that were asked to generate.
    generation: ComparedGeneration | None = None

    def __repr__(self) -> str:
        return f"Diff({self.a!r}, {self.b!r}: {self.verdict})"

    def __bool__(self) -> bool:
        # `assert gt.diff(a, b)` would pass whatever the models do.
        raise TypeError("a Diff is neither true nor false. Test its `match`.")

    @property
    def score(self) -> float | None:
        """The worst of the `scores`, which a tolerance is held against."""
        return self.scores[0].value if self.scores else None

    @property
    def output_error(self) -> float | None:
        """The largest total error of an output that is no cache, or of what `on` names.

        It is None if no outputs were paired.
        """
        chosen = [score.error for score in self.scores if score.name in self.on]
        outputs = [pair.total_error for pair in self.outputs if pair.tensor not in self.caches]
        return max(chosen or outputs, default=None)
