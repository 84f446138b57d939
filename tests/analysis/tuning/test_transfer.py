import numpy as np
import pytest
from scipy import optimize, stats
from sklearn.linear_model import Ridge, RidgeCV

from graphtap.analysis.tuning import transfer
from harness.onnx_models import randn

sizes = pytest.mark.parametrize(("count", "width"), [(90, 7), (30, 30), (24, 80)])


def task(count, width, regression=False):
    """A few hidden causes give both the features and the targets."""
    causes = randn(count, 4, dtype=float)
    features = causes @ randn(4, width, seed=1) + 0.5 * randn(count, width, seed=2) + 0.3
    signal = causes[:, :3] + 0.5 * randn(count, 3, seed=3)
    return features, signal if regression else np.eye(3)[signal.argmax(1)]


def papers_logme(f, y):
    """Algorithm 1 of You et al. (2021), with whole matrices, run until it settles."""
    (n, d), alpha, beta = f.shape, 1.0, 1.0
    sigma = np.linalg.eigvalsh(f.T @ f)
    for _ in range(300):
        a = alpha * np.eye(d) + beta * f.T @ f
        m = beta * np.linalg.solve(a, f.T @ y)
        misfit = np.square(f @ m - y).sum()
        evidence = n * np.log(beta / (2 * np.pi)) + d * np.log(alpha) - np.linalg.slogdet(a)[1]
        evidence -= beta * misfit + alpha * m @ m
        gamma = (beta * sigma / (alpha + beta * sigma)).sum()
        alpha, beta = gamma / (m @ m), (n - gamma) / misfit
    return evidence / (2 * n)


@sizes
@pytest.mark.parametrize("regression", [False, True])
def test_logme_is_the_papers(count, width, regression):
    features, targets = task(count, width, regression)
    expected = np.mean([papers_logme(features, column) for column in targets.T])
    assert transfer.logme(features, targets) == pytest.approx(expected, abs=1e-4)


def test_zlogme_is_the_papers_on_standardised_features():
    features, targets = task(90, 7)
    expected = np.mean([papers_logme(stats.zscore(features), y - y.mean()) for y in targets.T])
    found = transfer.zlogme(features * np.arange(1, 8) + 100, targets)
    assert found == pytest.approx(expected, abs=1e-4)


@sizes
def test_logme_is_the_greatest_density_of_the_targets(count, width):
    features, targets = task(count, width)

    def surprise(logs):
        covariance = np.exp(logs[0]) * features @ features.T + np.exp(logs[1]) * np.eye(count)
        return -stats.multivariate_normal(cov=covariance).logpdf(targets[:, 0]) / count

    expected = -optimize.minimize(
        surprise, [-3, -3], method="Nelder-Mead", bounds=[(-16, 3)] * 2
    ).fun
    assert transfer.logme(features, targets[:, :1]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("score", [transfer.logme, transfer.hscore])
def test_the_unit_of_the_features_does_not_matter(score, scale):
    features, targets = task(24, 80)
    assert score(features * scale, targets) == pytest.approx(score(features, targets), abs=1e-6)


@sizes
def test_the_hscore_is_the_regularised_trace_less_what_chance_gives(count, width):
    features, targets = task(count, width)
    standard = stats.zscore(features)
    covariance = np.cov(standard, rowvar=False, bias=True)
    inverse = np.linalg.inv(covariance + width / count * np.eye(width))
    means = targets @ (targets.T @ standard / targets.sum(0)[:, None])
    trace = np.trace(inverse @ np.cov(means, rowvar=False, bias=True))
    chance = np.trace(inverse @ covariance) / (count - 1)
    assert transfer.hscore(features, targets) == pytest.approx((trace - 2 * chance) / (1 - chance))


@pytest.mark.parametrize("score", [transfer.logme, transfer.hscore])
def test_a_few_useful_features_beat_much_noise(score):
    useful, noise = randn(60, 4), randn(60, 300, seed=1)
    assert score(useful, useful[:, :1] + 0.5 * noise[:, :1]) > score(noise[:, 1:], useful[:, :1])


@sizes
def test_the_probe_predicts_each_sample_from_the_others(count, width):
    features, targets = task(count, width)
    standard = (features - features.mean(0)) / features.std(0)
    whole = RidgeCV(np.logspace(-4, 2, 13) * width).fit(standard, targets)
    expected = [
        Ridge(whole.alpha_)
        .fit(np.delete(standard, row, 0), np.delete(targets, row, 0))
        .predict(standard[[row]])[0]
        for row in range(count)
    ]
    found = transfer.probe(features, targets)
    np.testing.assert_allclose(found.held_out, expected, atol=1e-6)
    fitted = features @ found.weight.T + found.bias
    np.testing.assert_allclose(fitted, whole.predict(standard), atol=1e-6)


def test_dead_features_explain_nothing():
    dead, targets = np.zeros((20, 5)), task(20, 5)[1]
    noise = stats.norm(0, np.sqrt(np.square(targets).mean(0))).logpdf(targets).mean()
    assert transfer.logme(dead, targets) == pytest.approx(noise)
    assert transfer.hscore(dead, targets) == 0
    np.testing.assert_allclose(transfer.probe(dead, targets).bias, targets.mean(0))
