"""A user's table: what each kind of column becomes, the ways of saving it, and the refusals."""

import gzip
import io

import numpy as np
import pandas as pd
import pytest

from fedsim.data.load import prepare
from fedsim.data.readers import table, table_files
from fedsim.data.settings import DataSettings
from fedsim.errors import BadInput

ROWS = 120


def patients():
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "age": random.integers(20, 90, ROWS),
            "cost": np.where(np.arange(ROWS) % 7 == 3, np.nan, random.normal(5000, 900, ROWS).round(2)),
            "ward": random.choice(["east", "west", "north, upper"], ROWS),
            "site": np.repeat(["Bern", "Zürich", "Aarau"], [60, 40, 20]),
            "sick": random.choice(["no", "yes"], ROWS),
        }
    )


CLEAN = patients().to_csv(index=False)


@pytest.fixture
def load(tmp_path):
    def read(content, name="data.csv", test=None, label="sick", **flags):
        if isinstance(content, pd.DataFrame):
            content = content.to_csv(index=False)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        if test is not None:
            flags["test_file"] = str(tmp_path / "test.csv")
            test.to_csv(flags["test_file"], index=False)
        return prepare(DataSettings(dataset=str(tmp_path / name), label=label, **flags), tmp_path / "scratch")

    return read


def fields(dataset):
    return [split.fields() | {"client": split.owners} for split in (dataset.train, dataset.test)]


def inputs_of(dataset):
    return [column["name"] for column in dataset.preprocessing["columns"]]


def test_inputs_are_those_of_scikit_learn_fitted_to_the_training_file(load):
    preprocessing = pytest.importorskip("sklearn.preprocessing")
    train = patients()[:90]
    test = patients()[90:].assign(age=lambda frame: frame.age + 100)
    test.loc[95, "ward"] = "annex"
    dataset = load(train, test=test[test.columns[::-1]], ignore_columns="site")
    scaler = preprocessing.StandardScaler().fit(train[["age", "cost"]])
    one_hot = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False).fit(train[["ward"]])
    for split, frame in ((dataset.train, train), (dataset.test, test)):
        numbers = np.nan_to_num(scaler.transform(frame[["age", "cost"]]))
        expected = np.column_stack([numbers, frame.cost.isna(), one_hot.transform(frame[["ward"]])])
        np.testing.assert_allclose(split.fields()["x"], expected, atol=1e-6)
        assert [dataset.class_names[index] for index in split.fields()["y"]] == list(frame.sick)


def test_a_fifth_of_each_client_is_held_out_and_has_no_say_in_the_scale(load):
    dataset = load(CLEAN, client_column="Site")
    assert np.bincount(dataset.train.owners).tolist() == [16, 48, 32]
    assert np.bincount(dataset.test.owners).tolist() == [4, 12, 8]
    assert inputs_of(dataset) == ["age", "cost", "ward"]
    ages = dataset.train.fields()["x"][:, 0]
    assert (ages.mean(), ages.std()) == pytest.approx((0, 1), abs=1e-6)


def as_parquet(frame):
    file = io.BytesIO()
    frame.to_parquet(file)
    return file.getvalue()


def with_costs(style):
    return patients().assign(cost=lambda frame: frame.cost.map(style, na_action="ignore"))


RESAVED = {
    "semicolons.csv": patients().to_csv(index=False, sep=";", decimal=","),
    "quoted-commas.csv": patients().to_csv(index=False, decimal=","),
    "tabs.tsv": patients().to_csv(index=False, sep="\t", quoting=1),
    "windows.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old-mac.csv": CLEAN.replace("\n", "\r"),
    "titles.csv": "Sick,,,,\nExported 2 May\n\n" + CLEAN.replace("\n", "\n,,,,\n\n,,\n"),
    "margin.csv": CLEAN.replace("\n", ",,\n"),
    "case.csv": CLEAN.replace("sick", " SICK ").replace("east", "East ", 9).replace("yes", "Yes", 9),
    "pasted.csv": CLEAN.replace("north, upper", "north,\xa0 upper.", 5).replace("west", "\uff57est", 5),
    "gaps.csv": patients().to_csv(index=False, na_rep="#N/A"),
    "money.csv": with_costs("${:,.2f}".format).to_csv(index=False),
    "index.csv": patients().to_csv(),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "typed.parquet": as_parquet(patients().astype({"ward": "category", "age": "int8"})),
}


@pytest.mark.parametrize("name", RESAVED)
def test_a_resaved_table_reads_as_the_clean_one(load, name):
    clean = load(CLEAN, client_column="site")
    np.testing.assert_equal(fields(load(RESAVED[name], name, client_column="site")), fields(clean))


def test_a_frame_reads_as_its_file(tmp_path):
    (tmp_path / "data.csv").write_text(CLEAN, encoding="utf-8")
    settings = DataSettings(label="sick")
    from_file = table.read(tmp_path / "data.csv", settings)
    np.testing.assert_equal(
        table.from_frames(patients(), None, settings).train.inputs[:], from_file.train.inputs[:]
    )


@pytest.mark.parametrize("name", ["data.csv", "data.parquet"])
def test_ids_and_dates_are_no_inputs(load, capsys, name):
    days = pd.date_range("2020-01-01", periods=ROWS)
    frame = patients().assign(
        row=np.arange(ROWS) + 1,
        PatientId=np.arange(ROWS) // 3 * 977,
        name=[f"person {row}" for row in range(ROWS)],
        admitted=days,
        left=days[np.arange(ROWS) % 3].strftime("%d/%m/%Y"),
        lipid=np.arange(ROWS) * 3,
        body_mass_index=np.arange(ROWS) % 30,
        scanner_id=np.arange(ROWS) % 3,
    )
    dataset = load(as_parquet(frame) if name.endswith("parquet") else frame, name)
    assert inputs_of(dataset) == ["age", "cost", "ward", "site", "lipid", "body_mass_index", "scanner_id"]
    assert dataset.preprocessing["columns"][-1]["levels"] == ["0", "1", "2"]
    assert (
        "row (row numbers), PatientId (ids), name (ids or free text), admitted (dates)"
        in capsys.readouterr().err
    )


def test_ids_and_dates_that_look_like_quantities_are_no_inputs(load):
    rows = np.arange(ROWS)
    unused = {
        "MRN": 100_003 + 7919 * rows,
        "Case No.": 50 * rows,
        "entry": 5001 + rows * 3 // 2,
        "Date of death": np.where(patients().sick == "yes", 45_000 + rows % 50, np.nan),
        "AdmissionDate": 20240101 + rows % 28,
    }
    used = {"sales to date": 40_000 + 9 * rows, "build date": 1950 + rows % 40, "number of beds": rows % 90}
    assert inputs_of(load(patients().assign(**unused, **used))) == ["age", "cost", "ward", "site", *used]
    assert "year" in inputs_of(load(patients()[:60].assign(year=1960 + rows[:60])))


@pytest.mark.parametrize("client", [None, "site"])
def test_no_patient_is_both_trained_and_tested_on(load, client):
    people = np.arange(ROWS) // 4
    dataset = load(patients().assign(age=people, patient_id=people % 25), client_column=client)
    train, test = (set(split.fields()["x"][:, 0]) for split in (dataset.train, dataset.test))
    assert train.isdisjoint(test) and 20 <= len(dataset.test) <= 28
    assert not client or np.bincount(dataset.test.owners).tolist() == [4, 12, 8]


@pytest.mark.parametrize("client", [None, "site"])
@pytest.mark.parametrize("has_test_file", [False, True])
def test_no_patient_is_both_trained_and_validated_on(load, client, has_test_file):
    people = np.arange(ROWS) // 4
    frame = patients().assign(age=people, patient_id=people)
    dataset = load(frame, test=frame[:8] if has_test_file else None, client_column=client, val_fraction=0.25)
    train, val = (set(split.fields()["x"][:, 0]) for split in (dataset.train, dataset.val))
    assert train.isdisjoint(val) and len(val) == round(0.25 * len(train | val))


def test_whole_dollars_need_no_other_sign_of_the_decimal_mark(load):
    frame = patients().drop(columns="cost").assign(price=100_000 + 997 * np.arange(ROWS))
    dollars = frame.assign(price=frame.price.map("${:,}".format))
    assert load(dollars, label="price").target_mean == load(frame, label="price").target_mean


def test_prices_are_quantities_and_come_back_in_their_units(load):
    frame = patients().assign(price=lambda frame: 100_000 + 997 * np.arange(ROWS))
    dataset = load(frame[:100], test=frame[100:], label="price")
    assert dataset.task == "regression"
    prices = dataset.test.fields()["y"] * dataset.target_std + dataset.target_mean
    np.testing.assert_allclose(prices[:, 0], frame.price[100:], rtol=1e-6)


def test_several_labels_are_flags_or_quantities(load):
    frame = patients().assign(old=lambda frame: frame.age > 60)
    dataset = load(frame[:100], test=frame[100:], label="sick, old")
    assert (dataset.task, list(dataset.class_names)) == ("multilabel", ["sick", "old"])
    np.testing.assert_equal(
        dataset.test.fields()["y"], np.column_stack([frame.sick == "yes", frame.old])[100:]
    )
    dataset = load(frame.dropna(), label="age,cost")
    assert (dataset.task, dataset.outputs) == ("regression", 2)


def test_a_stray_quote_in_tab_separated_text_swallows_no_row(load):
    rows = [f"{quote}film {row % 5} is fine\t{row % 2}" for row, quote in enumerate(['"', "", "", '" '] * 10)]
    dataset = load("\n".join(["text\tgood", *rows]), "data.tsv", label="good", text_column="text")
    assert len(dataset.train) + len(dataset.test) == 40
    assert dataset.vocabulary and "attention_mask" in dataset.train.fields()


def spoilt(column, value):
    frame = patients().astype(object)
    frame.loc[10, column] = value
    return frame


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (CLEAN, {"label": None}, "--label COLUMN"),
        (CLEAN, {"label": "sik"}, "unknown column 'sik'. Did you mean sick"),
        (CLEAN, {"client_column": "sites"}, "Did you mean site"),
        (CLEAN, {"client_column": "sick"}, "named twice"),
        (CLEAN, {"label": "age"}, "different whole numbers.*--task regression"),
        (CLEAN, {"task": "regression", "label": "ward"}, "line 2: ward .* must be a number"),
        (CLEAN, {"ignore_columns": "age,cost,ward,site"}, "no column to learn from"),
        (CLEAN, {"test": patients().drop(columns="cost")}, "test.csv: unknown column 'cost'"),
        (CLEAN, {"test": spoilt("cost", "lots")}, "test.csv, line 12: cost is 'lots'"),
        (CLEAN, {"name": "data.parquet"}, "cannot read .*data.parquet"),
        (spoilt("cost", "<5"), {}, "line 12: cost is '<5'"),
        (spoilt("cost", "inf"), {}, "line 12: cost is 'inf'"),
        (spoilt("sick", "N/A"), {}, "line 12: sick is 'N/A'"),
        (spoilt("site", ""), {"client_column": "site"}, "line 12: site is empty"),
        (
            spoilt("site", "bern"),
            {"client_column": "site"},
            "line 12: site is 'bern'; other rows have 'Bern'",
        ),
        (spoilt("sick", "?").assign(sick="no"), {}, "--label sick: .* two classes are needed"),
        (CLEAN + "Total,600000,,,\n", {}, "line 122: .* totals"),
        (CLEAN + "44,1", {}, "line 122: 2 cells under 5 headings"),
        (CLEAN.replace("yes", '"yes', 1).replace('"north, upper"', "north"), {}, "quote .* is not closed"),
        (CLEAN.replace("cost", "age"), {}, "2 columns named age"),
        ("cost;sick\n1.250;no\n950;yes\n", {}, "line 2: cost 1.250 could be 1.25 or 1250"),
        (CLEAN.encode("cp1252"), {}, "not UTF-8"),
        (CLEAN.encode("utf-16"), {}, "not UTF-8"),
        (CLEAN.splitlines()[0], {}, "no rows"),
        ("", {}, "is empty"),
        (as_parquet(patients().assign(scan=[[1]] * ROWS)), {"name": "data.parquet"}, "scan holds list"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 70 else "",
)
def test_a_table_that_cannot_be_read_names_the_cause(load, content, flags, message):
    with pytest.raises(BadInput, match=message):
        load(content, **flags)


@pytest.mark.parametrize("name", ["windows.csv", "packed.csv.gz", "typed.parquet"])
def test_the_size_limit_counts_what_a_file_unpacks_to(load, monkeypatch, name):
    monkeypatch.setattr(table_files, "MOST_BYTES", 3000)
    with pytest.raises(BadInput, match="larger than"):
        load(RESAVED[name], name)
