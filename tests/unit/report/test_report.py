"""The report's numbers and groups, on made-up run folders whose answers can be worked out on paper."""

import csv
import json

import numpy as np
import pytest
from filelock import FileLock
from written_runs import ALGORITHMS, markdown_tables, write_run, write_runs

from dfl_dist import cli
from dfl_dist.config.keys import Keys
from dfl_dist.report import figures
from dfl_dist.report.charts import swept_pair
from dfl_dist.report.curves import band
from dfl_dist.report.panels import arrange


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Runs the command on tmp_path/runs without drawing; gives the CSV's rows by name, and both tables."""
    monkeypatch.setattr(figures, "draw_figures", lambda contents: ([], []))

    def run(*arguments):
        assert cli.main(["report", str(tmp_path / "runs"), "--out", str(tmp_path / "out"), *arguments]) == 0
        with open(tmp_path / "out/results.csv", newline="", encoding="utf-8") as file:
            rows = {row["run"]: row for row in csv.DictReader(file)}
        return rows, *markdown_tables(tmp_path / "out/table.md")

    return run


def test_the_csv_has_a_row_for_each_run_with_every_key_and_total(tmp_path, report):
    folder = write_run(tmp_path / "runs/deep/er/a", line={"generalization_error": -0.02}, algorithm="dfedsam")
    (folder / "hessian.json").write_text('{"top_eigenvalue": 12.5, "round": 4}')
    write_run(tmp_path / "runs/b", algorithm="own.py:Prox", mu=0.1, layers=[3, 4], line={"mu": 7, "drift": 2})
    rows, *_ = report("--target=0.7")
    assert list(rows) == ["b", "deep/er/a"]
    assert set(Keys.model_fields) <= set(rows["b"])
    expected = {
        **{"status": "finished", "rho": "0.01", "lr": "0.1", "mu": "", "test_accuracy": "0.8"},
        **{"generalization_error": "-0.02", "total_client_bytes": "4000", "total_wire_bytes": "40"},
        **{"total_gradient_evaluations": "400", "total_seconds": "2.0", "rounds_to_target": "3"},
        "top_eigenvalue": "12.5",
    }
    assert {name: rows["deep/er/a"][name] for name in expected} == expected
    assert [rows["b"][name] for name in ("mu", "final_mu", "drift", "layers")] == ["0.1", "7", "2", "[3, 4]"]


def test_seeds_give_a_mean_and_a_sample_deviation_whatever_the_execution_keys(tmp_path, report):
    for seed, (final, engine) in enumerate([(0.7, "eager"), (0.8, "batched"), (0.9, "fused")]):
        write_run(tmp_path / f"runs/{seed}", [0.1, final], seed=seed, engine=engine, eval_every=seed)
    _, [row], _ = report()
    assert (row["Seeds"], row["Test accuracy (%)"]) == ("3", "80.00 ± 10.00")


def test_the_same_seed_twice_counts_once(tmp_path, report):
    write_run(tmp_path / "runs/a", [0.7])
    write_run(tmp_path / "runs/b", [0.9], engine="eager")
    (tmp_path / "runs/link").symlink_to(tmp_path / "runs")
    rows, [row], _ = report(str(tmp_path / "runs/a"))
    assert (row["Seeds"], row["Test accuracy (%)"]) == ("1", "70.00")
    assert [(name, found["averaged"]) for name, found in rows.items()] == [("a", "True"), ("b", "False")]
    assert "repeats a" in rows["b"]["note"]


@pytest.mark.parametrize(
    "settings, varying, sizes",
    [
        ([{"algorithm": name} for name in ALGORITHMS], ["algorithm"], [1] * 6),
        ([{"algorithm": name, "local_epochs": 1} for name in ALGORITHMS], ["algorithm"], [1] * 6),
        ([{"algorithm": "dfedsam"}, {"momentum": 0.9}], ["algorithm", "momentum"], [1, 1]),
        ([{"Q": q, "rho": rho} for q in (1, 4) for rho in (0, 0.1)], ["Q", "rho"], [1] * 4),
        ([{"accuracies": [0.5]}, {"accuracies": [0.5, 0.6], "seed": 1}], ["rounds"], [1, 1]),
        ([{"algorithm": "fedavg"}, {"topology": "ring"}], ["algorithm"], [1, 1]),
        ([{"partition": "iid", "alpha": alpha, "seed": seed} for seed, alpha in enumerate([1, 2])], [], [2]),
        ([{"dataset": "a.npz"}, {"dataset": "./a.npz", "seed": 1}], [], [2]),
        ([{"dataset": "a.npz"}, {"dataset": "a.npz", "data": "b", "seed": 1}], ["dataset"], [1, 1]),
        ([{"dataset": "own:make", "data": str(seed), "seed": seed} for seed in range(3)], [], [3]),
        ([{"dataset": "own:make", "data": v, "seed": s} for v in "ab" for s in (0, 1)], ["dataset"], [2, 2]),
        ([{"dataset": "own:make", "data": v, "noise": v} for v in "ab"], ["noise"], [1, 1]),
    ],
)
def test_which_keys_vary(tmp_path, settings, varying, sizes):
    study = write_runs(tmp_path, settings)
    assert study.varying == varying
    assert [len(group.counted) for group in study.groups] == sizes


def test_a_run_that_overrides_its_algorithm_is_labelled_so(tmp_path, report):
    settings = [
        {"algorithm": "dfedsam"},
        {"algorithm": "dfedsam", "momentum": 0.9},
        {"algorithm": "dfedavgm"},
    ]
    write_runs(tmp_path / "runs", settings)
    rows, table, _ = report()
    assert [row["overrides"] for row in rows.values()] == ["", "momentum=0.9", ""]
    assert [row["group"] for row in rows.values()] == ["dfedsam", "dfedsam (momentum=0.9)", "dfedavgm"]
    assert [(row["algorithm"], row["momentum"]) for row in table] == [
        ("dfedsam", "0"),
        ("dfedsam*", "0.9*"),
        ("dfedavgm", "0.9"),
    ]


def test_columns_keep_the_order_of_the_first_run_s_keys(tmp_path, report):
    settings = [{"algorithm": "dpsgd", "lr": 0.2, "Q": 2}, {"algorithm": "fedavg", "topology": "full"}, {}]
    write_runs(
        tmp_path / "runs",
        [keys | {"dataset": name, "data": name} for keys, name in zip(settings, "bab", strict=True)],
    )
    assert list(report()[1][0])[:5] == ["dataset", "algorithm", "Q", "lr", "Seeds"]


def test_an_override_that_all_runs_share_is_named_once(tmp_path, report):
    write_runs(tmp_path / "runs", [{"algorithm": name, "local_epochs": 1} for name in ("dfedavg", "dpsgd")])
    _, table, _ = report()
    assert [row["algorithm"] for row in table] == ["dfedavg*", "dpsgd"]
    assert "local_epochs=1 in place of 5" in (tmp_path / "out/table.md").read_text()


def write_cheap_and_dear(root):
    cheap = {"client_bytes": 1000, "gradient_evaluations": 100}
    dear = {"client_bytes": 1500, "gradient_evaluations": 200}
    write_run(root / "cheap", [0.1, 0.2, 0.3, 0.4, 0.5, 0.6], line=cheap, algorithm="fedavg")
    write_run(root / "dear", [None, 0.7, None, 0.8, None, 0.9], line=dear)


def test_the_default_budget_is_the_most_that_every_group_reached(tmp_path, report):
    write_cheap_and_dear(tmp_path / "runs")
    write_run(tmp_path / "runs/stopped", [0.99], status="interrupted", rounds=6, seed=1)
    write_run(tmp_path / "runs/silent", [0.3] * 6, line={"client_bytes": 0}, algorithm="dpsgd")
    rows, _, table = report()
    assert [row["At equal traffic (6 kB)"] for row in table] == ["80.00", "30.00†", "60.00"]
    # 600 evaluations last the dear run for three rounds, and it was last evaluated in the second.
    assert [row["At equal gradient evaluations (600)"] for row in table] == ["70.00", "30.00", "60.00"]
    assert (rows["dear"]["round_at_traffic"], rows["dear"]["round_at_gradients"]) == ("4", "2")


@pytest.mark.parametrize("budget", ["2.5kB", "2500", "2.5e3", "2.5 KB", "2.5k", "2.44140625KiB"])
def test_nothing_is_made_up_below_the_first_evaluation_or_past_the_last(tmp_path, report, capsys, budget):
    write_cheap_and_dear(tmp_path / "runs")
    rows, _, table = report(f"--traffic={budget}", "--gradients=1e3")
    assert [row["At equal traffic (2.5 kB)"] for row in table] == ["–", "20.00"]
    assert [row["At equal gradient evaluations (1,000)"] for row in table] == ["80.00", "60.00†"]
    assert rows["dear"]["accuracy_at_traffic"] == ""
    assert "eval_every" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(10))
def test_budgets_and_targets_match_a_plain_loop(tmp_path, report, seed):
    rng = np.random.default_rng(seed)
    accuracies = [float(rng.random()) if rng.random() < 0.6 else None for _ in range(11)] + [0.5]
    folder = write_run(tmp_path / "runs/a", accuracies)
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    lines = [line | {"client_bytes": int(rng.integers(0, 4))} for line in lines]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    budget, target = int(rng.integers(1, 20)), float(rng.random())
    sent, at_budget, reached = 0, "", ""
    for line in lines:
        sent += line["client_bytes"]
        if "test_accuracy" in line:
            at_budget = str(line["test_accuracy"]) if sent <= budget else at_budget
            reached = reached or (str(line["round"]) if line["test_accuracy"] >= target else "")
    row = report(f"--traffic={budget}", f"--target={target}")[0]["a"]
    assert (row["accuracy_at_traffic"], row["rounds_to_target"]) == (at_budget, reached)


@pytest.mark.parametrize("target", ["0.801", "80.1", "80.1%"])
def test_a_target_that_some_seeds_miss_says_so(tmp_path, report, target):
    for seed, accuracies in enumerate([[0.801, 0.7], [0.5, 0.9], [0.5, 0.6]]):
        write_run(tmp_path / f"runs/{seed}", accuracies, seed=seed)
    write_run(tmp_path / "runs/poor", [0.1, 0.2], algorithm="dpsgd")
    _, _, table = report(f"--target={target}")
    assert [row["Rounds to 80.1%"] for row in table] == ["1.5 ± 0.7 (2 of 3)", "not reached"]


def test_another_accuracy_can_be_the_metric(tmp_path, report):
    write_run(tmp_path / "runs/a", line={"val_accuracy": 0.25})
    write_run(tmp_path / "runs/b", algorithm="dpsgd")
    _, [results, _], [costs, unmeasured] = report("--metric=val_accuracy")
    assert (costs["Rounds to 23%"], unmeasured["Rounds to 23%"]) == ("1.0", "–")
    assert (results["Test accuracy (%)"], results["Validation accuracy (%)"]) == ("80.00", "25.00")
    assert costs["At equal traffic (4 kB)"] == "25.00"


def test_runs_that_did_not_finish_are_marked_and_enter_no_mean(tmp_path, report):
    write_run(tmp_path / "runs/good")
    for seed, status in enumerate(["diverged", "failed", "interrupted", "running"], start=1):
        write_run(tmp_path / f"runs/{status}", [0.1, None], status=status, rounds=4, seed=seed)
    with open(tmp_path / "runs/running/metrics.jsonl", "a") as file:
        file.write('{"round": 3, "sec')
    live = write_run(tmp_path / "runs/live", [], status="running", rounds=4, seed=5)
    with FileLock(live / ".lock"):
        rows, [row], _ = report()
    statuses = ["diverged", "failed", "finished", "interrupted", "running", "killed"]
    assert [found["status"] for found in rows.values()] == statuses
    assert row["Test accuracy (%)"] == "80.00"
    assert row["Seeds"] == "1 (1 diverged, 1 failed, 1 interrupted, 1 killed, 1 running)"
    assert (rows["diverged"]["rounds_done"], rows["diverged"]["evaluated_round"]) == ("2", "1")


@pytest.mark.parametrize(
    "name, change",
    [
        ("summary.json", None),
        ("summary.json", lambda text: text[:40]),
        ("summary.json", lambda text: b"[]"),
        ("summary.json", lambda text: b"\xff\x00"),
        ("summary.json", lambda text: text.replace(b'"format_version": 2', b'"format_version": 3')),
        ("summary.json", lambda text: text.replace(b'"rounds": 4', b'"rounds": null')),
        ("metrics.jsonl", None),
        ("metrics.jsonl", lambda text: text[:-30]),
        ("metrics.jsonl", lambda text: text + text),
        ("metrics.jsonl", lambda text: text.replace(b"1000", b"null", 1)),
        ("metrics.jsonl", lambda text: b"7\n" + text.partition(b"\n")[2]),
        ("metrics.jsonl", lambda text: b"\xff" + text[1:]),
    ],
)
def test_a_damaged_folder_is_marked_and_spoils_nothing(tmp_path, report, name, change):
    write_run(tmp_path / "runs/good", [0.1, 0.2, 0.3, 0.4])
    file = write_run(tmp_path / "runs/bad", seed=1) / name
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    rows, [row], _ = report()
    assert (rows["bad"]["status"], rows["bad"]["averaged"]) == ("damaged", "False")
    assert rows["bad"]["note"].startswith(name)
    assert row["Test accuracy (%)"] == "40.00"


def test_a_point_that_left_only_its_output_is_listed_but_not_a_tracker_s_folder(tmp_path, report):
    write_run(tmp_path / "runs/good")
    for folder in ("dfedavg,seed=1-0123abcd", "good/wandb/offline-run-1-0123abcd/files"):
        (tmp_path / "runs" / folder).mkdir(parents=True)
        (tmp_path / "runs" / folder / "output.log").write_text("out of memory")
    statuses = {name: row["status"] for name, row in report()[0].items()}
    assert statuses == {"dfedavg,seed=1-0123abcd": "damaged", "good": "finished"}


@pytest.mark.parametrize("content", ["{", "[]", '{"top_eigenvalue": 3, "round": 2}'])
def test_an_unreadable_or_stale_hessian_is_left_out_with_a_note(tmp_path, report, content):
    (write_run(tmp_path / "runs/a") / "hessian.json").write_text(content)
    row = report()[0]["a"]
    assert (row["status"], row["top_eigenvalue"]) == ("finished", "")
    assert "hessian.json" in row["note"]


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ([], "DIR"),
        (["missing"], "missing is not a folder"),
        (["empty"], "no run in empty"),
        (["runs", "--target=high"], "--target"),
        (["runs", "--target=101"], "--target"),
        (["runs", "--traffic=-1"], "--traffic"),
        (["runs", "--traffic=3 parsecs"], "--traffic"),
        (["runs", "--gradients=nan"], "--gradients"),
        (["runs", "--metric=val_accuracy"], "val_fraction"),
        (["runs", "--out=runs/a/summary.json"], "--out"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "runs/a")
    (tmp_path / "empty").mkdir()
    assert cli.main(["report", *arguments]) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "report").exists()


def layout(study):
    return {panel.title: [label for label, _ in panel.lines] for panel in arrange(study, study.groups)}


def test_topology_by_q_gives_a_panel_for_each_graph(tmp_path):
    graphs = ["ring", "grid", "full"]
    study = write_runs(tmp_path, [{"topology": graph, "Q": q} for graph in graphs for q in (10, 1, 2)])
    assert layout(study) == {f"topology={graph}": ["Q=1", "Q=2", "Q=10"] for graph in graphs}
    assert swept_pair(study, study.groups) == ("topology", "Q")


def test_a_server_method_stands_beside_every_graph(tmp_path):
    settings = [
        {"algorithm": name, "topology": graph} for name in ALGORITHMS[1:3] for graph in ("ring", "grid")
    ]
    study = write_runs(tmp_path, [*settings, {"algorithm": "fedavg"}])
    assert layout(study) == {f"topology={g}": ["fedavg", "dfedsam", "dfedavg"] for g in ("ring", "grid")}


def test_a_rate_tuned_for_each_method_makes_no_panels(tmp_path):
    methods = [{"algorithm": name, "clip_norm": clip} for name in ALGORITHMS[:4] for clip in (None, 10)][:7]
    study = write_runs(tmp_path, [keys | {"lr": [0.1, 0.05, 0.03][i % 3]} for i, keys in enumerate(methods)])
    assert [len(labels) for labels in layout(study).values()] == [7]


@pytest.mark.parametrize("seed", range(15))
def test_any_set_of_groups_is_drawn_whole_with_few_and_distinct_lines_in_a_panel(tmp_path, seed):
    rng = np.random.default_rng(seed)
    choices = {"algorithm": ALGORITHMS, "topology": ["ring", "grid"], "Q": [1, 2, 4], "lr": [0.1, 0.2, 0.3]}
    choices |= {"partition": ["iid", "dirichlet"], "alpha": [0.3, 0.6], "chebyshev": [False, True]}
    keys = rng.choice(list(choices), size=rng.integers(1, 6), replace=False)
    settings = [{str(key): rng.choice(choices[key]).item() for key in keys} for _ in range(25)]
    study = write_runs(tmp_path, settings)
    panels = arrange(study, study.groups)
    assert {group for panel in panels for _, group in panel.lines} == set(study.groups)
    assert all(len(dict(panel.lines)) == len(panel.lines) <= 12 for panel in panels)
    assert len({study.label(group) for group in study.groups}) == len(study.groups)


def test_a_curve_averages_only_the_rounds_that_every_seed_evaluated(tmp_path):
    study = write_runs(
        tmp_path, [{"accuracies": [0.1, 0.2, 0.4]}, {"accuracies": [None, 0.4, 0.8], "seed": 1}]
    )
    found = band(study.runs, study.terms.metric("test_accuracy"), "client_bytes")
    assert found.x.tolist() == [2000, 3000]
    assert found.mean == pytest.approx([30, 60])
    assert found.high - found.mean == pytest.approx([10 * 2**0.5, 20 * 2**0.5])
