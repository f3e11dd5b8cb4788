import unicodedata
from pathlib import Path

import pytest

from sea_eval.errors import InputError
from sea_eval.files import MAX_TEXT_FILE_BYTES
from sea_eval.pipeline.data.labels import read_labels
from sea_eval.zoo.classes import ClassList

IMAGE_NAMES = ["a.png", "b.png"]
PET_CLASSES = ClassList(("cat", "dog", "guinea pig"))


@pytest.fixture
def parse_labels(tmp_path):
    def parse_labels(text, names=IMAGE_NAMES, base=None, classes=None, encoding="utf-8"):
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        return read_labels(tmp_path / "labels.csv", Path("/home/photos"), names, base, classes)

    return parse_labels


def get_labels(result):
    labels, _ = result
    return {name: image_labels.label for name, image_labels in labels.items()}


@pytest.mark.parametrize(
    ("text", "base", "expected"),
    [
        (
            'ImageId,URL,x1,TrueLabel,TargetClass,Author\na,u,0.5,306,779,"Doe, J"\nb,u,0,1,2,x',
            None,
            [(305, 778), (0, 1)],
        ),
        ("filename,label,targeted_label\na.png,3,288\nb.png,1,6", None, [(3, 288), (1, 6)]),
        ("filename,label\na.png,306\nb.png,1", 1, [(305, None), (0, None)]),
        ("filename,label\na.png,306\nb.png,0", None, [(306, None), (0, None)]),
        ("a.png 65\nb.png 970\n", None, [(65, None), (970, None)]),
        ("a.png 65\nb.png 970\n", 1, [(64, None), (969, None)]),
        (
            "ImageId,PredictionString\na,n03995372 85 1 499 272\nb,n03481172 1 2 3 4 n03481172 5",
            None,
            [("n03995372", None), ("n03481172", None)],
        ),
        ("a.png guinea pig\nb.png dog", None, [("guinea pig", None), ("dog", None)]),
        ("filename,label\na.png,dog\nb.png,", None, [("dog", None), (None, None)]),
        ("filename\na.png\nb.png", None, [(None, None), (None, None)]),
        ("filename,label,target\na.png,dog,0\nb.png,cat,4", None, [("dog", 0), ("cat", 4)]),
    ],
)
def test_read_labels_parses_published_layouts(parse_labels, text, base, expected):
    labels, missing = parse_labels(text, base=base)
    assert labels == dict(zip(IMAGE_NAMES, expected, strict=True))
    assert missing == []


@pytest.mark.parametrize(
    "text",
    [
        "filename;label\r\na.png;306\r\nb.png;7\r\n",
        "filename\tlabel\ra.png\t306\rb.png\t7",
        "filename label\na.png  306\nb.png 7",
        "sep=;\nfilename;label\na.png;306,0\nb.png;7,00",
        " File Name , LABEL \n A.PNG , 306.0 \nb.png\u00a0, 7",
        "Image labels, March\n\n,filename,,label,\n,,,,\n,a.png,,306,\n,b.png,,7,\n,Total,,313,",
        '"label","filename"\n"3.06E+02","a.png"\n"007","b.png"',
        "id,filename,label\n1,a.png,306\nid,filename,label\n2,b.png,7\n3,b.png,7\n# end",
        "Datei;Klasse\na.png;306\nb.png;7",
        "a,306\nb,7",
        'path,label\n.\\a.png,306\n../photos/b.png,7\n="a",306\n/home/photos/b.png,7',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_labels_parses_spreadsheet_exports(parse_labels, text, encoding):
    _, missing = result = parse_labels(text, base=1, encoding=encoding)
    assert get_labels(result) == {"a.png": 305, "b.png": 6}
    assert missing == []


@pytest.mark.parametrize(
    ("encoding", "expected"),
    [
        ("cp1252", {"café.jpg": "crème brûlée", "Müller 2.jpg": "Käse", "niño.jpg": "piña"}),
        ("gbk", {"照片1.jpg": "狗", "照片2.jpg": "猫", "动物园.jpg": "大象"}),
        ("utf-8", {"a.jpg": "Tide 👩‍🔬 ✅"}),
        ("utf-8", {"кот.jpg": "кошка"}),
    ],
)
def test_read_labels_decodes_non_ascii_names(parse_labels, encoding, expected):
    text = "filename,label\r\n" + "".join(f"{name},{label}\r\n" for name, label in expected.items())
    assert get_labels(parse_labels(text, list(expected), encoding=encoding)) == expected


def test_read_labels_matches_nfd_file_names(parse_labels):
    name = unicodedata.normalize("NFD", "café.jpg")
    assert get_labels(parse_labels("filename,label\ncafé.jpg,cup", [name], encoding="utf-16")) == {
        name: "cup"
    }


def test_read_labels_keeps_numeric_ids_as_text(parse_labels):
    names = ["0123e45678901234.png", "007.png", "7.png"]
    result = parse_labels("ImageId,TrueLabel\n0123e45678901234,1\n007,2\n7,3", names)
    assert get_labels(result) == dict(zip(names, range(3), strict=True))


def test_read_labels_matches_images_in_subdirectories(parse_labels):
    names = ["adv/a.png", "images/a.png", "n01/b.png", "x/c.png", "y/c.png"]
    _, missing = result = parse_labels(
        "filename,label\na.png,0\nb,1\ny\\c.png,2\ntrain/b.png,3\ngone.png,4", names
    )
    assert get_labels(result) == {"images/a.png": 0, "n01/b.png": 1, "y/c.png": 2}
    assert missing == ["train/b.png", "gone.png"]


def test_read_labels_converts_indices_to_custom_class_names(parse_labels):
    expected = {"a.png": "cat", "b.png": "guinea pig"}
    assert get_labels(parse_labels("file,label\na,1\nb,3", base=1, classes=PET_CLASSES)) == expected
    assert (
        get_labels(parse_labels("file,label\na,CAT\nb,guinea_pig", classes=PET_CLASSES)) == expected
    )


def test_read_labels_accepts_numeric_class_names(parse_labels):
    sign_classes = ClassList(("30", "1", "stop"))
    assert get_labels(parse_labels("file,label\na,30\nb,stop", classes=sign_classes)) == {
        "a.png": "30",
        "b.png": "stop",
    }
    assert get_labels(parse_labels("file,label\na,1", classes=sign_classes)) == {"a.png": "1"}
    assert get_labels(parse_labels("file,label\na,1", classes=sign_classes, base=1)) == {
        "a.png": "30"
    }


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("filename,label\na.png,306", {}, "label_base"),
        ("a.png,306", {}, "label_base"),
        ("filename,label\na.png,3\nb.png,0", {"base": 1}, "line 3: the index 0 .*label_base"),
        ("file,label\na,3", {"base": 0, "classes": PET_CLASSES}, "line 2: the index 3.*label_base"),
        ("file,label\na,dogg", {"classes": PET_CLASSES}, "line 2: .*did you mean 'dog'"),
        ("file,label\na,0\n\na.png,2", {}, "line 4: 'a.png' has the label '2' .* on line 2"),
        ("file,label\na,0\n1.23E+16,2", {}, r"line 3: the ID '1.23E\+16' .* as text"),
        ("file,label\n42,0", {"names": ["0042.png"]}, "line 2: the ID '42' .* as text"),
        ("file,label\na,0", {"names": ["a.jpg", "a.png"]}, "line 2: 'a' may be 'a.jpg' or 'a.png'"),
        ("file,label\na.png,0", {"names": ["x/a.png", "y/a.png"]}, "line 2: 'a.png' may be"),
        ("file,label\na,0\nb,2.5", {}, "line 3: '2.5' is not a class index"),
        ("file,label\na,0\nb,-1", {}, "line 3: '-1' is not a class index"),
        ("file;label\na;0\nb;1.000", {}, "line 3: '1.000' is not a class index"),
        ("file,label\na,0\na,0\nb,#N/A", {}, "line 4: '#N/A' .* mixes"),
        ("file,label\na,tench, Tinca tinca", {}, "line 2: the cells do not match"),
        ('file,label\na,"dog\nb,cat', {}, "line 2: the cells do not match"),
        ("file,label,Label\na,0,1", {}, "line 1: two columns"),
        ("file,target\na,0", {}, "line 1: the column `target` is ambiguous"),
        ("file,label\n,dog", {}, "line 2: the label 'dog' has no image"),
        ("a.png,0,1", {}, "line 1: .*header"),
        ("file,label\nc.png,0", {}, "matches no image .*'c.png'.*'a.png'"),
        ("file,label\n", {}, "lists no image"),
        ("", {}, "lists no image"),
    ],
)
def test_read_labels_reports_cause_of_invalid_input(parse_labels, text, options, message):
    with pytest.raises(InputError, match=message):
        parse_labels(text, **options)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("labels.xlsx", b"PK\x03\x04", "save it as CSV"),
        ("labels.csv", bytes(range(256)) * 8, "not text"),
        ("labels.csv", None, "cannot read"),
    ],
)
def test_read_labels_rejects_non_csv_files(tmp_path, name, content, message):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_labels(tmp_path / name, tmp_path, IMAGE_NAMES, None, None)


def test_read_labels_rejects_oversized_file(tmp_path):
    with (tmp_path / "labels.csv").open("wb") as file:
        file.truncate(MAX_TEXT_FILE_BYTES + 1)
    with pytest.raises(InputError, match="limit of 100 MB"):
        read_labels(tmp_path / "labels.csv", tmp_path, IMAGE_NAMES, None, None)
