import pytest

from quickdit.bench import accuracy


@pytest.mark.slow
def test_on_gpt2_each_precision_errs_within_its_bound_of_comfy_kitchens():
    try:
        rows = accuracy.on_gpt2()
    except OSError as error:
        pytest.skip(f"GPT-2 cannot be downloaded: {error}")
    print(*rows, sep="\n")
    for row, bound in zip(rows, [1.05, 1.05, 1.05, 0.7, 0.85, 0.95], strict=True):
        assert row["to_peer"] <= bound, row


@pytest.mark.slow
def test_outlier_channels_harm_int4_a4_less_than_comfy_kitchens():
    rows = [row for row in accuracy.behind_outliers() if row["precision"] == "int4-a4"]
    assert [row["to_peer"] <= 0.7 for row in rows] == [True] * 4, rows
