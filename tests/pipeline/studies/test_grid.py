from sea_eval.pipeline.studies.config import load_study
from sea_eval.pipeline.studies.grid import build_cells


def test_build_cells_filters_by_selector():
    cells = build_cells(load_study("table3").config, ["mi/sea", "TI"])
    assert [cell.name for cell in cells] == ["MI / SEA", "TI / All", "TI / Ens", "TI / SEA"]


def test_build_cells_never_raises_image_limit():
    limits = {
        cell.name: cell.limit for cell in build_cells(load_study("table3", "small").config, (), 60)
    }
    assert (limits["MI / SEA"], limits["VT / SEA"]) == (60, 48)
