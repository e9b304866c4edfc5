import math

import pytest
from recording import read_recording
from replay_search import METHODS, main, replay
from replay_shapes import read_shape_table

from foretune.kernels.errors import FileError

TABLE = "block,layout,time,deviation\n16,rows,4,0.1\n16,tiles,,\n32,rows,2,5\n64,tiles,3,0\n"


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "gpu.csv"
    path.write_text(TABLE)
    return path


def test_recording_tells_failed_from_invalid(table):
    recording = read_recording(table)
    assert recording.space == {"block": [16, 32, 64], "layout": ["rows", "tiles"]}
    assert recording.timings[16, "tiles"] == (math.inf, 0)
    assert not recording.valid({"block": 32, "layout": "tiles"})


def test_noisy_choice_is_scored_by_its_recorded_mean(table):
    seen = []

    def method(recording, measure, trials, seed):
        seen.append(measure({"block": 16, "layout": "rows"}))

    assert {replay(method, read_recording(table), True, 1, seed) for seed in range(5)} == {(0.5, 1)}
    assert len(set(seen)) == 5


def test_every_method_finds_the_optimum_of_a_space_within_its_budget(table, capsys):
    peer = table.with_name("peer.csv")
    peer.write_text(TABLE)
    assert main([str(table), str(peer), "--seeds", "2", "--noise", "off"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert {row[0]: row[3] for row in rows if row[2] == "mean"} == dict.fromkeys(
        ["random", "tpe", "foretune", "warm"], "1.000"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1"),
        ("a,t,d\n1,2\n", "line 2: 2 fields"),
        ("a,t,d\n1,2,0\n2,fast,0\n", "line 3: expected a positive time"),
        ("a,t,d\n1,,\n", "no config has a time"),
        ("a;t;d\n1;2;0\n", "with commas between"),
        ("1,2,0\n2,3,0\n", "line 1: expected names"),
        (",a,t,d\n0,1,2,0\n", "every column needs a name"),
        ("a,b,time\n1,1,2.5\n1,2,3.5\n", "line 3: an earlier row has the same a;"),
    ],
)
def test_bad_file_gets_one_line(table, capsys, text, message):
    table.write_text(text)
    assert main([str(table)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert str(table) in line
    assert message in line


@pytest.mark.parametrize(
    "retype",
    [
        lambda text: text.replace(",", ", "),
        lambda text: text.replace(",", " ,\t").replace("\n", " \r"),
        lambda text: "\n" + text.replace("\n", ",\n,,,,\n  \n"),
        lambda text: text.replace("16,", "16.0,").replace(",n,", ', "n (columns)",'),
    ],
)
def test_tables_as_people_type_them_read_as_the_clean_ones(table, retype):
    clean = read_recording(table)
    table.write_text(retype(TABLE))
    assert read_recording(table) == clean
    table.write_text(retype("m,n,64/32,128/32\n8,16,1.5,\n8,32,3,2\n"))
    assert read_shape_table(table).times == {(8, 16): [1.5, math.inf], (8, 32): [3, 2]}


@pytest.mark.parametrize(
    ("row", "message"), [("8,", "whole sizes for m, n"), ("8,1.024", "whole sizes"), ("1,2", "same m, n")]
)
def test_slip_in_a_column_of_sizes_is_named(table, row, message):
    table.write_text(f"m,n,64/32\n1,2,1.5\n3,4,2.5\n{row},3.5\n")
    with pytest.raises(FileError, match=f"line 4: .*{message}"):
        read_shape_table(table)


def test_stopping_early_is_scored_with_the_trials_that_it_took(table, capsys):
    table.write_text("a,b,time,deviation\n" + "".join(f"{a},{b},{1 + a + b},0\n" for a in range(8) for b in range(8)))
    assert main([str(table), "--trials=60", "--seeds=1", "--noise=off", "--method=foretune", "--method=early"]) == 0
    whole, early = (line.split() for line in capsys.readouterr().out.splitlines()[1:])
    assert whole[3] == early[3] == "1.000"
    assert float(early[-1]) < float(whole[-1]) == 60


@pytest.mark.filterwarnings("ignore:Clip non-finite")
def test_gp_measures_as_many_distinct_configs_as_it_may(table):
    pytest.importorskip("scipy")
    table.write_text("a,b,time,deviation\n" + "".join(f"{a},{b},{a + b or ''},0\n" for a in range(5) for b in range(5)))
    assert replay(METHODS["gp"], read_recording(table), False, 12, 0)[1] == 12


def test_times_that_happen_to_be_whole_are_no_sizes(table):
    table.write_text("m,k,n,a,b,c\n1,2,3,15.0,25.0,3.1\n")
    assert read_shape_table(table).times == {(1, 2, 3): [15, 25, 3.1]}


@pytest.mark.parametrize("text", ["m,dim 1,a,b\n1,2,1.5,2.5\n", "m,dim 1,8/8\n1,2,1.5\n", "m,dim,8/8\n1,2.0,1.5\n"])
def test_column_that_may_be_a_size_or_a_config_is_named(table, text):
    table.write_text(text)
    with pytest.raises(FileError, match='whether "dim'):
        read_shape_table(table)
