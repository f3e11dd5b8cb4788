import pytest

from sea_eval.pipeline.commands.list_components import list_components


@pytest.mark.parametrize("table", list_components(), ids=lambda table: table.title)
def test_every_entry_has_distinct_description(table):
    descriptions = [description for _, description in table.rows]
    assert all(descriptions)
    assert len(set(descriptions)) == len(descriptions)
