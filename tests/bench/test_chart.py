import json
from xml.etree import ElementTree

from quickdit.bench import chart


def test_the_readmes_chart_shows_the_saved_results():
    drawn = chart.draw(json.loads(chart.RESULTS.read_bytes()))
    assert chart.CHART.read_text(encoding="utf-8") == drawn, "run python bench/chart.py"


def test_a_bar_is_as_long_as_its_share_of_stocks_time_in_the_same_run():
    def rows(column, times, **common):
        return [{"contender": name, column: ms, **common} for name, ms in times.items()]

    results = {
        "machine": [{"gpu": "A <card>"}],
        "speed": rows("step_ms", {"ComfyUI bf16": 1, "ComfyUI INT8": 100, "QuickDiT int8": 50}, workload="small"),
        "RTX race": [
            {"workload": "small", "engine": engine, "step_ms": ms}
            for engine, ms in {"QuickDiT": 70, "ComfyUI": 200, "ComfyUI with INT8 attention": 100}.items()
        ],
        "precisions": rows("step_ms", {"ComfyUI INT8": 200, "mxfp8": 50, "int4": 150}),
        "LTX block": rows("block_ms", {"ComfyUI INT8": 10, "QuickDiT int8": 8}, weights="plain"),
    }
    svg = ElementTree.fromstring(chart.draw(results))
    assert [float(bar.get("width")) for bar in svg.findall("{*}rect")[3:]] == [
        400,
        200,
        400,
        280,
        400,
        100,
        400,
        300,
        400,
        320,
    ]
    assert {"50.0 ms, 2.00x", "50.0 ms, 4.00x", "150.0 ms, 1.33x", "8.0 ms, 1.25x"} < set(svg.itertext())
