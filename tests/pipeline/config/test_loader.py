import pytest

from sea_eval import InputError, load_audit


def test_load_audit_accepts_path_keyword(tmp_path):
    path = tmp_path / "weekly audit.toml"
    path.write_text('[data]\nimages = "photos"', encoding="utf-8")
    audit = load_audit(path=path, limit=3)
    assert (audit.name, audit.data.limit) == ("weekly-audit", 3)
    assert audit.data.images == tmp_path.resolve() / "photos"


def test_load_audit_rejects_keys_that_differ_only_in_case(tmp_path):
    path = tmp_path / "audit.toml"
    path.write_text("seed = 1\nSeed = 2", encoding="utf-8")
    with pytest.raises(InputError, match="duplicate key 'seed'"):
        load_audit(path)
