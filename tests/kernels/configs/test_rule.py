"""A file's rule, as it is stored and as calls of an op follow it."""

import contextlib
import functools
import json
import os
import pickle
import re
from dataclasses import replace

import pytest
import torch

import foretune
from foretune import Config
from foretune.autotune.cli import main
from foretune.kernels.backends.cpu.host import host_model
from foretune.kernels.configs import lookup
from foretune.kernels.configs.config_file import read_config_file, render_config_file, save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.in_force import in_force
from foretune.kernels.configs.rule_in_force import RuleEntry
from foretune.kernels.errors import NotTunedError
from foretune.kernels.ops import get_op
from foretune.kernels.problem import Kind, Problem
from support.rules import save_tuned
from support.work import calls_made

pytestmark = pytest.mark.filterwarnings("error::foretune.ForetuneWarning")

KEY = Kind("relu", "float32")
SMALL, MIDDLING, LARGE = CONFIGS = [Config("explicit_parallel", 1, width) for width in (4, 8, 16)]
# The winner at 16 is hopeless at 1024, and the reverse. Between them, neither is the one to use.
TIMES = {(16,): [1.0, 1.05, 3.0], (32,): [1.2, 1.0, 3.0], (1024,): [9.0, 3.1, 3.0], (2048,): [18.0, 8.0, 5.0]}


def save(folder, times=TIMES, **options):
    return save_tuned(folder, host_model(), KEY, [config.as_dict() for config in CONFIGS], times, **options)


def choice(size, mode="tuned"):
    return lookup.choose(get_op("relu"), torch.float32, (size,), host_model(), mode)


def source_of(found):
    """To a program, a rule's choice is `nearest` too."""
    return "rule" if found.source == "nearest" and isinstance(found.entry, RuleEntry) else found.source


def test_exact_entry_wins_and_other_sizes_follow_the_times_on_both_sides(config_dir):
    path = save(config_dir)
    found = [choice(size) for size in (16, 1024, 200, 512, 3000)]
    assert [each.config for each in found] == [SMALL, LARGE, MIDDLING, MIDDLING, LARGE]
    assert [source_of(each) for each in found] == ["exact", "exact", "rule", "rule", "rule"]
    assert {each.path for each in found} == {path}
    x = torch.randn(200)
    assert torch.equal(foretune.relu(x), x.relu())


def test_far_size_gets_the_best_all_round_config_unless_the_ops_default_changes_there(config_dir, monkeypatch):
    save(config_dir)
    template = type(foretune.kernels.backends.backend_named("cpu").template(get_op("relu")))
    monkeypatch.setattr(
        template, "default", lambda self, op, dtype, shape, model: Config("direct", 1 + (shape[0] > 10**6))
    )
    assert [(source_of(choice(size)), choice(size).config) for size in (1, 10**5)] == [("rule", MIDDLING)] * 2
    assert source_of(choice(10**7)) == "default"
    save(config_dir, TIMES | {(2 * 10**6,): [9.0, 8.0, 7.9]}, torch_us={(2 * 10**6,): 7.0})
    assert [(choice(size).config, choice(size).uses_torch) for size in (1, 10**8)] == [(MIDDLING, False), (LARGE, True)]


def test_strict_mode_takes_near_sizes_and_tuned_ranges_only(config_dir):
    save(config_dir)
    assert source_of(choice(100, "strict")) == "rule"
    for size in (200, 10**5):
        with pytest.raises(NotTunedError):
            choice(size, "strict")
    save(config_dir, ranges=[((16,), (2048,))])
    assert choice(200, "strict").config == MIDDLING
    with pytest.raises(NotTunedError):
        choice(10**5, "strict")


def test_whether_torch_is_faster_is_decided_for_each_size(config_dir):
    save(config_dir, torch_us={(16,): 0.5, (32,): 0.9, (1024,): 9.0, (2048,): 15.0})
    assert [choice(size).uses_torch for size in (16, 24, 96, 200, 1500)] == [True, True, False, False, False]


def test_show_explains_the_rules_choice(config_dir, capsys):
    save(config_dir, torch_us={shape: 1.2 * min(times) for shape, times in TIMES.items()}, ranges=[((16,), (2048,))])
    assert main(["show", "--device", "cpu", "--op", "relu", "--dtype", "float32", "--shape", "200"]) == 0
    said = capsys.readouterr().out
    assert "order:  explicit_parallel 1x8; torch; " in said
    assert "range:  16..2048" in said
    assert main(["show", "--device", "cpu", "--op", "relu", "--dtype", "float32", "--shape", "1"]) == 0
    assert "order:  none is predicted" in capsys.readouterr().out


def test_show_lists_no_range_that_has_lost_an_end(config_dir, capsys):
    save(config_dir, ranges=[((16,), (2048,))])
    for is_listed in (True, False):
        assert main(["show", "--device", "cpu", "--op", "relu"]) == 0
        assert ("16..2048" in capsys.readouterr().out) == is_listed
        path = config_dir / host_model().file_name
        path.write_text(path.read_text().replace('"shape": [16]', '"shape": [17]'))


def test_entry_that_the_rule_was_not_learned_with_serves_the_sizes_nearest_to_it(config_dir):
    save(config_dir)
    other = Config("direct", 1)
    path = save_entries(config_dir, host_model(), [Entry(KEY.at((n,)), other.as_dict()) for n in (200, 2048)])
    assert read_config_file(path).rules[KEY].outdated == {(2048,)}
    assert [source_of(choice(size)) for size in (210, 2100, 40)] == ["nearest", "nearest", "rule"]


def test_later_folders_entries_yield_to_the_rule_only_within_its_range(config_dir, tmp_path_factory, monkeypatch):
    other = tmp_path_factory.mktemp("other")
    save_entries(other, host_model(), [Entry(KEY.at((n,)), Config("direct", 1).as_dict()) for n in (200, 3000)])
    save(config_dir, ranges=[((16,), (2048,))])
    for folders, inside in [((config_dir, other), "rule"), ((other, config_dir), "nearest")]:
        monkeypatch.setenv("FORETUNE_CONFIG_DIR", os.pathsep.join(map(str, folders)))
        assert [source_of(choice(size)) for size in (200, 210, 3100)] == ["exact", inside, "nearest"]


def test_pickled_kernel_keeps_the_rules_choice_and_names_no_class_of_the_rule(config_dir):
    save(config_dir)
    data = pickle.dumps(foretune.get_kernel("relu", torch.float32, 200, "cpu"))
    assert (pickle.loads(data).config, b"RuleEntry" in data) == (MIDDLING, False)


def edit_rule(path, **changes):
    fields = json.loads(path.read_text())
    fields["size_rules"][0] |= changes
    path.write_text(json.dumps(fields))


def test_calls_follow_the_first_row_of_the_table_that_fits(config_dir):
    rows = [
        {"sizes": "16..500", "multiple_of": "10", "order": ["torch", 2]},
        {"sizes": "16..500", "order": [1]},
        {"sizes": "16..2048", "order": [0]},
    ]
    edit_rule(path := save(config_dir), table=rows)
    kept = [Config(**config) for config in read_config_file(path).rules[KEY].configs]
    found = [(kept.index(choice(size).config), choice(size).uses_torch) for size in (5, 499, 500, 501, 8000)]
    assert found == [(1, False), (1, False), (2, True), (0, False), (0, False)]


def test_rule_with_no_table_goes_by_the_times_at_the_nearest_size(config_dir):
    path = save(config_dir, torch_us={(16,): 0.5, (32,): 9.0})
    edit_rule(path, table=None, weights=[1.0, 0.0], noise=0.02)
    found = [choice(size) for size in (20, 150, 200)]
    assert [(each.config, each.uses_torch) for each in found] == [(SMALL, True), (MIDDLING, False), (LARGE, False)]
    assert {source_of(each) for each in found} == {"rule"}
    assert read_config_file(path).rules[KEY].extra == {}


def test_verdict_that_is_edited_by_hand_reaches_the_sizes_around_it(config_dir):
    path = save(config_dir)
    assert not choice(17).uses_torch
    path.write_text(path.read_text().replace('"use": "kernel"', '"use": "torch"', 1))
    assert [choice(size).uses_torch for size in (16, 17, 1000)] == [True, True, False]


@pytest.mark.parametrize(("mode", "newer"), [("tuned", []), ("tuned", [9000]), ("strict", [])])
def test_size_gets_the_same_choice_whatever_was_looked_up_before(config_dir, mode, newer):
    save(config_dir, TIMES | {(2**22,): [9.0, 8.0, 7.0]}, torch_us={(16,): 0.5}, ranges=[((32,), (1024,))])
    save_entries(config_dir, host_model(), [Entry(KEY.at((n,)), Config("direct", 1).as_dict()) for n in newer])

    def outcome(look_up):
        with contextlib.suppress(NotTunedError):
            found = look_up()
            return found.config if isinstance(found.config, dict) else found.config.as_dict(), *[*vars(found).values()][
                1:
            ]

    for size in sorted({int(2 ** (step / 8)) + more for step in range(8 * 28) for more in (0, 1)}):
        afresh = outcome(functools.partial(lookup.explain_choice, KEY.at((size,)), host_model(), mode))
        assert outcome(functools.partial(choice, size, mode)) == afresh


def test_deleting_the_entries_ends_their_rule_and_range(config_dir):
    path = save(config_dir, ranges=[((16,), (2048,))])
    file = read_config_file(path)
    for kept, source in [([16, 32, 1024], "rule"), ([16], "default")]:
        entries = {problem: entry for problem, entry in file.entries.items() if problem.shape[0] in kept}
        path.write_bytes(render_config_file(replace(file, entries=entries)))
        assert source_of(choice(200)) == source
        with pytest.raises(NotTunedError):
            choice(200, "strict")


def test_bad_entry_is_not_covered_up_by_the_rule(config_dir):
    path = save(config_dir, ranges=[((16,), (2048,))])
    path.write_text(path.read_text().replace('"shape": [32], "config"', '"shape": [32], "konfig"'))
    with pytest.warns(foretune.ForetuneWarning), pytest.raises(NotTunedError):
        choice(32, "strict")


def test_kept_config_that_cannot_run_is_passed_over_with_a_warning(config_dir):
    path = save(config_dir)
    entries, rules = path.read_text().split('"size_rules"')
    path.write_text(entries + '"size_rules"' + rules.replace('"elements_per_thread": 8', '"elements_per_thread": 7'))
    with pytest.warns(foretune.ForetuneWarning, match="line 11: .* this config of the rule is ignored"):
        found = choice(512)
    assert [Config(**found.entry.order[1]), found.entry.order[0]["elements_per_thread"]] == [found.config, 7]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"16": [1.05, ', '"16": [', "for each of the 3 configs"),
        ('"16": [1.05', '"16": [0', "positive number"),
        ('"16": [1.05', '"16": [NaN', "not a finite number"),
        ('"16": [', '"16x2": [', "number of axes"),
        ('"16": [', '"1..6": [', "is a range"),
        ('"16..2048"', '"2048..16"', "not a size"),
        ('"order": [', '"order": [3, ', "from 0 to 2"),
        ('"sizes": "', '"sizes": "4x', "number of axes"),
        ('"order": [', '"multiple_of": "0", "order": [', "multiple_of"),
        ('"configs": [', '"configs": [3, ', "list of configs"),
    ],
)
def test_bad_rule_is_reported_with_its_line_and_kept_and_the_entries_still_apply(config_dir, old, new, cause):
    path = save(config_dir, ranges=[((16,), (2048,))])
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    with pytest.warns(foretune.ForetuneWarning, match=f"line 11: .*({cause}).*the rule is ignored"):
        assert source_of(choice(512)) == "nearest"
    save_entries(config_dir, host_model(), [Entry(Problem("gelu", "float32", (1,)), SMALL.as_dict())])
    assert new in path.read_text()


def test_rule_has_a_line_for_each_config_and_size_and_reads_back_however_it_is_laid_out(config_dir):
    path = save(config_dir, times=TIMES | {(4096,): [float("inf"), 9.0, 8.0]})
    text = path.read_text()
    assert re.search(r'^ +"4096": \[1.125, 1.0, "fails"\]$', text, re.MULTILINE)
    path.write_text(json.dumps(json.loads(text)))
    assert render_config_file(read_config_file(path)).decode() == text


def test_new_size_costs_about_the_same_among_twenty_times_the_sizes(config_dir):
    work = []
    for count in (40, 800):
        save(config_dir, {(16 * n,): [n, 20, count - n + 1] for n in range(1, count + 1)})
        assert source_of(choice(333)) == "rule"
        work.append(calls_made(lambda: choice(335)))
    assert work[1] < 2 * work[0]


def test_choice_that_must_hold_for_a_range_of_sizes_ignores_their_alignment(config_dir):
    save(config_dir, {(n,): [1.0, 2.0, 3.0] if n % 16 else [2.0, 1.0, 3.0] for n in (64, 67, 128, 131, 256, 259)})
    assert {choice(size).config for size in (160, 161)} == {SMALL, MIDDLING}
    group = in_force(host_model()).groups[KEY]
    blind = [group.rule.read((size,), knows_alignment=False)[0] for size in (160, 161)]
    assert blind[0] == blind[1]
