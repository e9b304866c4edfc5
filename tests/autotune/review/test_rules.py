"""`merge`, `diff`, `check` and `report` on files with rules."""

import itertools
import json

import pytest

from foretune.kernels.configs.config_file import read_config_file
from foretune.kernels.problem import Kind
from support.rules import save_tuned
from support.sample_files import CURRENT, DEVICE

KEY = Kind("relu", "float16")
A, B, C = ({"strategy": "direct", "threads": threads, "elements_per_thread": 1} for threads in (64, 128, 256))
TIMES = {(16,): [1.0, 2.0], (4096,): [6.0, 4.0]}


def save(folder, configs=(A, B), times=TIMES, **options):
    return save_tuned(folder, DEVICE, KEY, configs, times, **CURRENT | options)


def merged(command, tmp_path, *paths):
    """The rule that every order of `paths` gives."""
    outs = [tmp_path / f"merged-{number}" for number, _ in enumerate(itertools.permutations(paths))]
    for out, order in zip(outs, itertools.permutations(paths), strict=True):
        assert command("merge", *order, "--out", out).status == 0
    assert len({(out / DEVICE.file_name).read_bytes() for out in outs}) == 1
    return read_config_file(outs[0] / DEVICE.file_name).rules[KEY]


def row(rule, size):
    return {config["threads"]: time for config, time in zip(rule.configs, rule.times[size,], strict=True)}


def test_merge_unites_sizes_configs_and_ranges_and_makes_up_no_time(command, tmp_path):
    first = save(tmp_path / "a", ranges=[((16,), (4096,))])
    second = save(tmp_path / "b", (B, C), {(4096,): [4.0, 5.0], (65536,): [9.0, 6.0]}, ranges=[((4096,), (65536,))])
    rule = merged(command, tmp_path, first, second)
    assert [row(rule, size) for size in (16, 4096, 65536)] == [
        {64: 1, 128: 2, 256: None},
        {64: 1.5, 128: 1, 256: 1.25},
        {64: None, 128: 1.5, 256: 1},
    ]
    assert [*map(str, rule.ranges)] == ["16..4096", "4096..65536"]
    checked = command("check", tmp_path / "merged-0")
    assert (checked.status, "lacks times for 16 and 1 more" in checked.err) == (0, True)


def test_merging_a_file_with_itself_changes_nothing(command, tmp_path):
    path = save(tmp_path / "a", ranges=[((16,), (4096,))])
    before = path.read_bytes()
    command("merge", path, "--out", path.parent)
    assert path.read_bytes() == before


def test_merge_keeps_no_config_that_either_file_found_unsafe(command, tmp_path):
    second = save(tmp_path / "b", (B, C), {(4096,): [4.0, 5.0], (65536,): [9.0, 6.0]})
    second.write_text(second.read_text().replace('"configs"', f'"unsafe": {json.dumps({"65536": [A]})}, "configs"'))
    rule = merged(command, tmp_path, save(tmp_path / "a"), second)
    (path,) = (tmp_path / "merged-0").glob("*.json")
    assert A not in rule.configs
    assert [(each.problem.shape, each.config) for each in read_config_file(path).rejections] == [((65536,), A)]


def test_merge_never_mixes_times_of_different_kernels(command, tmp_path):
    stale = save(tmp_path / "a", (B, C), {(n,): [2.0, 1.0] for n in (1, 2, 3)}, kernel_hash="old")
    assert merged(command, tmp_path, stale, save(tmp_path / "b")) == read_config_file(save(tmp_path / "b")).rules[KEY]


def test_merge_keeps_the_range_of_a_rule_that_loses(command, tmp_path):
    stale = save(tmp_path / "a", ranges=[((16,), (4096,))], kernel_hash="old")
    current = save(tmp_path / "b", times={(n,): [2.0, 1.0] for n in (1, 2)})
    assert [*map(str, merged(command, tmp_path, stale, current).ranges)] == ["16..4096"]


def test_size_whose_winner_came_from_a_file_without_a_rule_is_outdated(command, tmp_path):
    faster = save(tmp_path / "b", (C, A), {(16,): [0.5, 0.6], (17,): [0.5, 0.6]})
    faster.write_text(json.dumps(json.loads(faster.read_text()) | {"size_rules": []}))
    assert merged(command, tmp_path, save(tmp_path / "a"), faster).outdated == {(16,)}


def test_diff_says_how_a_rule_differs(command, tmp_path):
    old = save(tmp_path / "a")
    new = save(tmp_path / "b", (A, C), TIMES | {(64,): [1.0, 1.1]}, ranges=[((16,), (4096,))])
    text = command("diff", old, new, "--markdown").out
    assert "1 rule differs" in text
    assert "1 config added, 1 config removed, 1 size added, 1 range added (16..4096), another kept config is" in text
    (change,) = json.loads(command("diff", old, new, "--json").out)["devices"][0]["rules"]
    assert (change["change"], change["new"]["ranges"]) == ("changed", ["16..4096"])
    assert "no changes" in command("diff", old, old).out


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ('"threads": 64', '"threads": 6400', "invalid"),
        ('"threads": 64', '"threads": 32', "outside"),
        (CURRENT["kernel_hash"], "old", "stale"),
        ('"times"', '"tmes"', "malformed"),
    ],
)
def test_check_finds_a_fault_that_only_the_rule_has(command, tmp_path, old, new, kind):
    path = save(tmp_path)
    assert command("check", path) == (0, "files: 1, entries checked: 2, faults: 0\n", "")
    entries, rules = path.read_text().split('"size_rules"')
    path.write_text(entries + '"size_rules"' + rules.replace(old, new))
    ran = command("check", path, "--json")
    (fault,) = json.loads(ran.out)["faults"]
    assert (ran.status, fault["kind"], "line 9: the rule for" in fault["message"]) == (1, kind, True)


def test_rule_whose_entries_were_all_deleted_fails_no_check(command, tmp_path):
    path = save(tmp_path, ranges=[((16,), (4096,))], kernel_hash="old")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"entries": []}))
    ran = command("check", path)
    assert (ran.status, "has no entry" in ran.err, "tune" in ran.err.replace(str(path), "")) == (0, True, False)


def test_duplicate_rule_is_mended_by_the_merge_that_check_names(command, tmp_path):
    path = save(tmp_path)
    fields = json.loads(path.read_text())
    path.write_text(json.dumps(fields | {"size_rules": fields["size_rules"] * 2}))
    assert "to mend: foretune merge" in command("check", path).out
    command("merge", path, "--out", tmp_path)
    assert json.loads(path.read_text()) == fields


def test_workload_is_covered_inside_a_tuned_range(command, tmp_path):
    workload = tmp_path / "workload.json"
    workload.write_text(json.dumps({"format": 1, "problems": [{"op": "relu", "dtype": "float16", "shape": [256]}]}))
    assert command("check", save(tmp_path / "a"), "--workload", workload).status == 1
    assert command("check", save(tmp_path / "b", ranges=[((16,), (4096,))]), "--workload", workload).status == 0


def test_report_draws_each_kept_configs_time_against_size(command, tmp_path):
    pytest.importorskip("matplotlib")
    from foretune.autotune.review.charts import _kept_charts

    file = read_config_file(save(tmp_path, torch_us={(16,): 3.0, (4096,): 5.0}))
    (figure,) = _kept_charts(file, "relu")
    assert {line.get_label(): line.get_xydata().tolist() for line in figure.axes[0].lines} == {
        "direct 64x1": [[16, 1], [4096, 6]],
        "direct 128x1": [[16, 2], [4096, 4]],
        "torch": [[16, 3], [4096, 5]],
    }
    assert command("report", file.path, "--op", "relu", "--out", tmp_path / "report").status == 0
    (page,), (chart,) = ([*(tmp_path / "report").glob(name)] for name in ("*.md", "*.sizes-of-relu-1.png"))
    assert chart.name in page.read_text()
    assert "| 4096 | 1.50x | 1.00x |" in page.read_text()
    assert command("report", file.path, "--op", "gelu").status == 2


def test_report_draws_the_batches_of_each_layer_by_themselves():
    pytest.importorskip("matplotlib")
    from foretune.autotune.review.charts import _series

    first, second, rest = [(m, 8, 16) for m in (1, 4, 16, 64)], [(m, 16, 8) for m in (1, 4, 16)], [(1, 2, 3), (2, 3, 4)]
    assert list(map(list, _series(dict.fromkeys(sorted(first + second + rest))))) == [first, second, rest]


def test_merge_gives_a_table_to_a_rule_that_has_none(command, tmp_path):
    path = save(tmp_path)
    before, fields = path.read_bytes(), json.loads(path.read_text())
    assert fields["size_rules"][0].pop("table")
    path.write_text(json.dumps(fields))
    command("merge", path, "--out", tmp_path)
    assert path.read_bytes() == before
