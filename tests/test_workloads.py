import csv
import io
import random

import pytest

from autotune.errors import InputError
from autotune.problems import Gemm, GroupedGemm
from autotune.workloads import SUITES, Row, problem_text, read_problem, read_workloads, sources, to_csv
from autotune.workloads.row import MAX_ROWS, merged
from tests.command import status_of

CLEAN = "name,m,n,k,dtype,count\ncafé,16,4096,1024,fp16,3\nup,1..64,512,256,bf16,1\n"
CLEAN_ROWS = [Row(Gemm(m=16, n=4096, k=1024, dtype="fp16"), "café", 3), Row(Gemm(m=1, n=512, k=256), "up", m_last=64)]


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "shapes.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_workloads([path])

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\n,,,,,\n\n# a note\n"),
        CLEAN.replace("\n", ",,\n"),
        'Our m, n and "k\n\n' + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("name,m,n,k,dtype", '"Name",M,N,K,DType').replace("fp16", "HALF").replace("bf16", "bfloat16"),
        CLEAN.replace("4096", '"4,096"').replace("512", "512.0"),
    ],
)
def test_csv_as_people_save_it(read, content):
    assert read(content) == CLEAN_ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("title\nm,n,k\n\n1,x,3", r"shapes.csv, line 4, column 2 \(n\): .*'x'"),
        ("m,n,k\n1,4.096,3", r"column 2 \(n\)"),
        ("m,n,k\n1,-2,3", r"column 2 \(n\)"),
        ("m,n,k\n1,2," + "9" * 5000, r"column 3 \(k\)"),
        ("m,n,k\n8..4,2,3", r"column 1 \(m\)"),
        ("m,n,k\n1,,3", r"column 2 \(n\): gemm needs"),
        ("m,n,k,count\n1,2,3,0", r"column 4 \(count\)"),
        ("m,n,k,dtype,b_layout\n1,2,3,fp17,row", r"column 4 \(dtype\): .*fp17"),
        ("m,n,k,dtype,b_layout\n1,2,3,fp16,diagonal", r"column 5 \(b_layout\)"),
        ("m,n,k,epilogue\n1,2,3,acc +", r"column 4 \(epilogue\)"),
        ("m,n,k,groups\n1,2,3,4", "set op to grouped_gemm"),
        ("m,n,k,dtpye\n1,2,3,fp16", "line 1: unknown column 'dtpye'; did you mean 'dtype'"),
        ("m,n,k,M\n1,2,3,4", "twice"),
        ("m,n,k\n1,2,3,4", "column 4: '4' is under no heading"),
        ('m,n,k,name\n1,2,3,"open\n4,5,6,lost', "line 2: .*quotes"),
        ("m,n,k\n", "no problem"),
        ("1,2,3\n", "no header"),
        ("", "no header"),
        (b"PK\x03\x04\x00\x00\x81\x00\x00", "not text"),
    ],
)
def test_bad_csv_names_the_place(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("decod", "did you mean 'decode'"),
        ("runs/lr=3/missing.csv", "no file 'runs/lr=3/missing.csv'"),
        ("gemm", "quote it"),
        ("gem m=1 n=2 k=3", "did you mean 'gemm'"),
        ("m=1 n=2", "needs a value for k"),
        ("m=1,128 n=2 k=3", "has a comma"),
        ("m=1 n=2 k=3 epilogue=acc * 2", "quote a value"),
        ("m=1 n=2 k=3 epilogue='acc", "closing quotation"),
        ("m=1..4 n=2 k=3", "has 3"),
        ("demo", "has 4"),
        ("m=" + "1" * 70_000, "at most"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_source(source, message):
    with pytest.raises(InputError, match=message):
        read_problem(source)


@pytest.mark.parametrize("name", ["ж", "文\u00d7", "µ"])
def test_a_short_name_in_utf8_is_not_taken_for_another_encoding(read, name):
    assert read(f"name,m,n,k\n{name},1,2,3\n")[0].name == name


def test_limits(read, monkeypatch):
    with pytest.raises(InputError, match=f"at most {MAX_ROWS}"):
        merged(Row(Gemm(m=m, n=8, k=8)) for m in range(10**9))
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 20)
    with pytest.raises(InputError, match="only a cuBLASLt log"):
        read(CLEAN)


def test_a_folder_does_not_hide_a_suite(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").mkdir()
    assert len(read_workloads(["demo"])) == 4


@pytest.mark.parametrize("suite", SUITES)
def test_suites_read_back(read, suite):
    rows = read_workloads([suite])
    assert len(rows) == len(SUITES[suite].read_text().splitlines()) - 1
    assert read(to_csv(rows)) == rows


def random_row(rng):
    fields = {size: rng.choice([0, 2, 14, 64, 4096]) for size in "mnk"}
    choices = {
        "dtype": ["fp16", "tf32", "e4m3", "int8", "fp64"],
        "out_dtype": ["fp32", "bf16"],
        "a_layout": ["col"],
        "b_layout": ["row"],
        "misaligned": ["none", "a+out"],
        "epilogue": ["swiglu", "-acc", "x = acc + bias[n]\nx * skip[m, n], x"],
        "precision": ["fast", "tf32"],
        "deterministic": [False],
    }
    fields |= {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.3}
    if rng.random() < 0.1:
        fields |= {"epilogue": "scaled", "operand_dtypes": ("fp16", "fp32")}
    grouped = GroupedGemm(**fields, groups=2, group_sizes=rng.choice([(), (0, fields["m"])]))
    name = "".join(rng.choices("=+-@'\",;\t\r\n#é中 a", k=rng.randrange(6)))
    return Row(rng.choice([Gemm(**fields), grouped]), name, rng.choice([1, 7]), rng.choice([None, 5000]))


def test_random_rows_read_back_and_hold_no_formula(read):
    rng = random.Random(0)
    for _ in range(60):
        rows = merged(random_row(rng) for _ in range(rng.randint(1, 6)))
        text = to_csv(rows)
        assert read(text) == rows
        assert not any(cell.startswith(tuple("=+-@")) for cells in csv.reader(io.StringIO(text)) for cell in cells)
        assert [read_problem(problem_text(row.problem)) for row in rows] == [row.problem for row in rows]


def test_canonical_text_is_short():
    problem = read_problem("M=16 n=4096 k=64 b_layout=col out_dtype=bf16 epilogue='silu(gate) * up'")
    assert problem_text(problem) == "gemm m=16 n=4096 k=64 dtype=bf16 epilogue=swiglu"
    assert to_csv([Row(problem)]) == "op,m,n,k,dtype,epilogue\ngemm,16,4096,64,bf16,swiglu\n"


def test_only_rows_that_differ_in_count_merge():
    texts = ["m=1 n=8 k=8", "m=1..1 n=8 k=8 count=2", "m=1 n=8 k=8 name=q", "m=1..2 n=8 k=8"]
    assert [(row.name, row.count, row.m_last) for row in read_workloads(texts)] == [
        ("", 3, None),
        ("q", 1, None),
        ("", 1, 2),
    ]


@pytest.mark.parametrize(("first", "last", "sizes"), [(3, 20, [3, 4, 8, 16, 20]), (4, 8, [4, 8]), (0, 2, [0, 1, 2])])
def test_a_range_stands_for_its_ends_and_powers_of_two(first, last, sizes):
    assert [problem.m for problem in Row(Gemm(m=first, n=8, k=8), m_last=last).problems()] == sizes


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["demo"], 0, "square,gemm,1024,1024,1024,bf16"),
        ([], 2, "name a workload"),
        (["demo", "--tokens", "1,x"], 2, "--tokens takes a list"),
        (["demo", "--tensor-parallel", "2"], 2, "only to a model"),
    ],
)
def test_command(capsys, arguments, status, text):
    assert status_of("workload", *arguments) == status
    assert text in capsys.readouterr()[bool(status)]
