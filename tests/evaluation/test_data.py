import json

import datasets
import pandas
import pytest

from depthc.errors import DataError
from depthc.evaluation.data import Columns, Example, read_examples
from depthc.evaluation.scoring.labels import read_classes
from depthc.runtime.tasks import Classifier

ROWS = [("fine, really; it's good", "1"), ('a "dull" café', "0"), ("NA", "1")]
CSV = 'text,label\n"fine, really; it\'s good",1\n"a ""dull"" café",0\nNA,1\n'
JSONL = "\n".join(json.dumps({"id": 7, "text": text, "label": label}) for text, label in ROWS)


def read(tmp_path, name, content, **columns):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(example.input, example.label) for example in read_examples(path, Columns(**columns))]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", CSV.replace("text,label", " Text , LABEL")),
        ("a.csv", "Reviews for May\n\n" + CSV.replace("NA", "\n,\nNA")),
        ("a.csv", "Reviews for May,\n" + CSV),
        ("a.csv", 'text;label\n"fine, really; it\'s good";1\n"a ""dull"" café";0\nNA;1'),
        ("a.tsv", "text\tlabel\n" + "\n".join(map("\t".join, ROWS))),
        ("a.jsonl", "\ufeff" + JSONL + "\n\n"),
        ("a.json", JSONL),
        ("a.json", "[" + JSONL.replace("\n", ",") + "]"),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path, name, content) == ROWS


def test_one_column_is_not_split_at_spaces_or_semicolons(tmp_path):
    texts = ["very good", "bad; very bad", "so so"]
    assert read(tmp_path, "a.csv", "\n".join(["text", *texts])) == [(t, None) for t in texts]
    assert read(tmp_path, "a.txt", "\n\n".join(texts)) == [(t, None) for t in texts]


def test_two_text_columns_are_a_pair_in_the_files_order(tmp_path):
    assert read(tmp_path, "a.csv", "b,label,a\nfirst one,1,second one") == [
        (("first one", "second one"), "1")
    ]


def test_unclear_columns_are_settled_by_option(tmp_path):
    content = "remark,tone\nvery good,positive\nnot good,negative"
    with pytest.raises(DataError, match=r"\['remark', 'tone'\].*--text-column"):
        read(tmp_path, "a.csv", content)
    assert read(tmp_path, "a.csv", content, label="Tone")[0] == ("very good", "positive")
    assert read(tmp_path, "a.csv", content, text=["remark"])[0] == ("very good", None)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "\n", "is empty"),
        ("a.csv", "text,label\n", "is empty"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2 is not JSON"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": null}', "line 3: 'text' is None"),
        ("a.csv", "text,label\ngood one,1\nbad, really,0\nso so,1", "line 3 has 3 cells"),
        ("a.csv", "text\ngood, fun\nbad, dull", "line 2 has 2 cells"),
        ("a.csv", "a fine film,1\na dull film,0", "line 1 looks like data"),
        ("a.csv", "text,Text\na b,c d", "names a column twice"),
        ("a.csv", "a,b,c\nx y,x y,x y", "Cannot tell which columns"),
        ("a.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("a.doc", "text", "Cannot tell the format"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, name, content)


def test_data_in_memory():
    assert read_examples([("a", "b")])[0].input == ("a", "b")
    assert read_examples({"text": ["a", "b"], "label": [0, 1]})[1] == Example("b", 1, "data[1]")
    with pytest.raises(DataError, match=r"data\[0\].*To give labels"):
        read_examples([("a", 1)])


def labels_of(labels, multi_label=False):
    examples = [Example("", label, f"row {index}") for index, label in enumerate(labels)]
    return read_classes(examples, Classifier(["Red", "Green", "Blue"], multi_label)).tolist()


def test_a_label_is_a_name_or_an_index():
    assert labels_of([1, "1", 1.0, " GREEN", True]) == [[False, True, False]] * 5
    for bad, message in [(3, "no label '3'"), (None, "has no label"), ([1], "problem_type")]:
        with pytest.raises(DataError, match=f"row 1.*{message}"):
            labels_of([0, bad])


def test_multi_label_rows_are_lists_or_flags():
    expected = [[True, False, True], [False, False, False]]
    for labels in ([[0, 2], []], ["red, blue", ""], [[1, 0, 1], [0, 0, 0]], ["[1,0,1]", "0;0;0"]):
        assert labels_of(labels, multi_label=True) == expected


TWO = [{"text": "NA", "label": 1}, {"text": "a fine; warm film", "label": 0}]


def pairs(data, columns=None):
    return [(example.input, int(example.label)) for example in read_examples(data, columns)]


def test_every_container_gives_the_same_rows(tmp_path, monkeypatch):
    frame, dataset = pandas.DataFrame(TWO), datasets.Dataset.from_list(TWO)
    frame.to_parquet(tmp_path / "rows.parquet")
    frame.to_json(tmp_path / "columns.json")
    frame.to_csv(tmp_path / "indexed.csv")
    (tmp_path / "wrapped.json").write_text(json.dumps({"version": 1, "data": TWO}))
    asked = []
    monkeypatch.setattr(datasets, "load_dataset", lambda *a, **k: asked.append((*a, k)) or dataset)
    for data in (frame, dataset, "someone/reviews:test", *tmp_path.iterdir()):
        assert pairs(data) == pairs(TWO), data
    assert asked == [("someone/reviews", None, {"split": "test"})]
    with pytest.raises(DataError, match=r"has the splits \['train', 'test'\]"):
        read_examples(datasets.DatasetDict(train=dataset, test=dataset))


def test_usual_names_are_recognised_and_others_can_be_named(tmp_path):
    (tmp_path / "a.csv").write_text(
        "Export of 2 May\n\nUser;Review Text ;Sentiment\nann;null;Pos\nbo;dull plot;awful\n"
    )
    examples = read_examples(tmp_path / "a.csv", Columns(label_map={"Awful": "negative"}))
    assert [example.input for example in examples] == ["null", "dull plot"]
    assert read_classes(examples, Classifier(["NEGATIVE", "POSITIVE"], False)).argmax(
        1
    ).tolist() == [1, 0]


def test_a_datasets_class_names_count_before_its_numbers():
    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["b", "a"])
    )
    examples = read_examples(datasets.Dataset.from_list(TWO, features))
    for labels, expected in ((["A", "B"], [0, 1]), (["LABEL_0", "LABEL_1"], [1, 0])):
        assert read_classes(examples, Classifier(labels, False)).argmax(1).tolist() == expected


def test_a_folder_of_images_is_labelled_by_its_subfolders(tmp_path):
    for name in ("cat/1.JPG", "dog/2.png", "dog/notes.txt", ".hidden/3.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found = [(example.input, example.label) for example in read_examples(tmp_path)]
    assert found == [(tmp_path / "cat/1.JPG", "cat"), (tmp_path / "dog/2.png", "dog")]
