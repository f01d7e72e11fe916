"""Graph files as people and their tools write them give the clean file's W, or a message with the cause."""

import io
import random

import networkx as nx
import numpy as np
import pytest
from graph_cases import metropolis
from scipy.io import mmwrite
from scipy.sparse import csr_array

from dfl_dist import Config, InputError
from dfl_dist.config.keys import FROM_PYTHON
from dfl_dist.data.labels import number_clients
from dfl_dist.topology import Topology, read_graph

# A triangle with a tail. Its weights are not all equal, so a wrong order of the nodes shows.
GRAPH = nx.Graph([(0, 1), (1, 2), (0, 2), (2, 3)])
W = metropolis(GRAPH)


@pytest.fixture
def read(tmp_path):
    def read(content, name="graph.txt"):
        path = tmp_path / name
        if isinstance(content, np.ndarray):
            np.save(path := tmp_path / "graph.npy", content)
        elif callable(content):
            content(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_graph(str(path)).toarray()

    return read


def table(matrix, form="{:.17g}", separator=","):
    return "".join(separator.join(form.format(value) for value in row) + "\n" for row in matrix)


@pytest.mark.parametrize(
    "text",
    [
        "0 1\n1 2\n0 2\n2 3",
        "\ufeffSource,Target\r\n0,1\r\n1,2\r\n,\r\n0,2\r\n2,3\r\n\r\n",
        "sep=;\nOur network;;\n\n;from;to\n;1;2\n;2;3\n;1;3\n;3;4\n",
        "My graph\n0\t1\n1  2\n 0 2 # a comment\n% another\n2 3\n",
        "left,right\n8,9\n9,10\n8,10\n10,11\n",
        "0 1\n1 0\n1 2\n2 1\n0 2\n2 0\n2 3\n3 2\n3 3\n0 1\n",
        "0 1 0.5\n1 2 2\n0 2 1e-3\n2 3 7\n0 3 0\n",
        "source,target,colour\n0,1,2\n1,2,0\n0,2,1\n2,3,1\n",
        "0;1;0,5\n1;2;1,5\n0;2;1\n2;3;1\n",
        "0,1,{}\n1,2,{'weight': 2, 'kind': 'a b'}\n0,2,{}\n2,3,{}\n1,3,{'weight': 0.0}\n",
        ",source,target\n0,0,1\n1,1,2\n2,0,2\n3,2,3\n",
        ",0,1\n0,0,1\n1,1,2\n2,0,2\n3,2,3\n",
        "Id,Target,Source,Type,Label,Weight\n0,1,0,Undirected,,1\n1,2,1,Undirected,x,1\n2,2,0\n3,3,2\n",
        "EndNodes_1,EndNodes_2\n1,2\n2,3\n1,3\n3,4\n",
        'Node A,Node B\nAmes,Bonn\nBonn,"Cape Town, ZA"\nAmes,"Cape Town, ZA"\n"Cape Town, ZA",De Pere\n',
        "from,to,weight,note\na,b,1,x\nb,c,2,x\na,c,1,x\nc,d,1,x\n",
        "u v\nv w\nu w\nw x\n",
        "node1 node2\nnode2 node3\nnode1 node3\nnode3 node4\n",
        table(list(GRAPH.edges), "{:.18e}", " "),
        table(W),
        "Weights\n" + table(W, separator=";").replace(".", ","),
        "Var1,Var2,Var3,Var4\n" + table(W),
        "0,1,2,3\n" + table(W),
        "5/12 1/3 1/4 0\n1/3 5/12 1/4 0\n25% 25% 25% 25%\n0 0 1/4 3/4\n",
        "0 1 1 0\n1 0 1 0\n1 1 0 1\n0 0 1 0\n",
        "1 1 1 0\n0 1 1 0\n0 0 1 1\n0 0 0 1\n",
        ",d,c,a,b\nd,0,1,0,0\nc,1,0,1,1\nb,0,1,1,0\na,0,1,0,1\n",
        '"V1" "V2" "V3" "V4"\n"1" 0 1 1 0\n"2" 1 0 1 0\n"3" 1 1 0 1\n"4" 0 0 1 0\n',
    ],
)
def test_ordinary_text_files(text, read):
    np.testing.assert_allclose(read(text), W, atol=1e-15)


@pytest.mark.parametrize(
    ("text", "graph"),
    [
        ("0 0", nx.empty_graph(1)),
        ("a,b", nx.path_graph(2)),
        ("1 0\n0 1", nx.path_graph(2)),
        ("0 1\n1 2", nx.path_graph(3)),
        ("0.5,0.5\n0.5,0.5", nx.path_graph(2)),
        ("0 1 1\n1 2 1\n2 3 1", nx.path_graph(4)),
        ("0 1 0\n1 0 1\n0 1 0", nx.path_graph(3)),
        ("0 1 1\n1 2 1\n2 0 1", nx.cycle_graph(3)),
        ("1 2 1\n1 3 1\n2 3 1", nx.cycle_graph(3)),
        ("hub 1\nhub 2\nhub 3", nx.Graph([(3, 0), (3, 1), (3, 2)])),
    ],
)
def test_small_files_that_are_square_by_chance(text, graph, read):
    np.testing.assert_allclose(read(text), metropolis(graph), atol=1e-15)


@pytest.mark.parametrize("seed", range(60))
def test_random_edge_lists(seed, read):
    rng = random.Random(seed)
    nodes = rng.randint(3, 14)
    graph = nx.gnp_random_graph(nodes, rng.random() ** 2, seed)
    nx.add_path(graph, rng.sample(range(nodes), nodes))
    name = rng.choice(
        [str, lambda n: str(n + 1), lambda n: f"{7 * n}.0", "site{:02}".format, '"é {:02}"'.format]
    )
    edges = [rng.sample(edge, 2) for edge in graph.edges for _ in range(rng.randint(1, 2))]
    extra = rng.choice([[], ["1"], ["0.25"], ["{}"], ["{'weight': 3, 'km': 2}"]])
    rows = [[*map(name, edge), *extra] for edge in rng.sample(edges, len(edges))]
    header = rng.choice([[], [["source", "target"]], [["FROM", "TO", "Weight"][: len(rows[0])]]])
    separator = rng.choice([" ", "  ", "\t", ",", ", ", ";", "|"])
    lines = [separator.join(row) for row in header + rows]
    for _ in range(rng.randint(0, 3)):
        lines.insert(rng.randint(0, len(lines)), rng.choice(["", " ", "# 1, 2; 3", separator]))
    text = rng.choice(["\n", "\r\n", "\r"]).join(rng.choice([[], ["Network"]]) + lines)
    np.testing.assert_allclose(read(text), metropolis(graph), atol=1e-15)


def test_random_text_gives_a_stochastic_matrix_or_a_message(read):
    rng = random.Random(0)
    pieces = [*'0112 \t,;"#{}-\0', "\n", "\n", "\n", "0.5", "a", "source", "target", "nan", "1e999", "0 1\n"]
    accepted = 0
    for _ in range(500):
        try:
            matrix = read("".join(rng.choices(pieces, k=rng.randint(0, 14))))
        except InputError:
            continue
        accepted += 1
        np.testing.assert_allclose(matrix.sum(1), 1)
    assert accepted > 20


@pytest.mark.parametrize(
    "names", [["10", "9", "-1", "1e2"], ["n10", "n2", "1"], ["1_2", "1_10", "3"], ["10", "inf", "9"]]
)
def test_a_name_means_the_same_client_in_the_graph_and_in_the_data(names):
    ids, _ = number_clients(np.array(names), None)
    named, numbered = (read_graph("random", nx.path_graph(nodes)) for nodes in (names, ids.tolist()))
    assert named.toarray().tolist() == numbered.toarray().tolist()


def test_networkx_writers(read):
    graph = nx.relabel_nodes(GRAPH, {0: 8, 1: 9, 2: 10, 3: 11})
    nx.set_edge_attributes(graph, np.float64(2), "weight")
    for write in (nx.write_edgelist, nx.write_weighted_edgelist):
        np.testing.assert_allclose(read(lambda path, write=write: write(graph, path)), W, atol=1e-15)
    for same in (graph, graph.to_directed(), nx.MultiGraph([*GRAPH.edges, (1, 0), (3, 3)])):
        matrix = read(lambda path, same=same: nx.write_graphml(same, path), "G.GraphML")
        np.testing.assert_allclose(matrix, W, atol=1e-15)


def test_arrays_in_files_and_from_python(read):
    adjacency, edges = nx.to_numpy_array(GRAPH), np.array(GRAPH.edges)
    for array in (W.astype(">f8"), adjacency, adjacency.astype(bool), edges, edges.T + 1.0):
        np.testing.assert_allclose(read(array), W, atol=1e-15)
    for given in (W, W.tolist(), csr_array(W), GRAPH, list(GRAPH.edges)):
        np.testing.assert_allclose(read_graph("random", given).toarray(), W, atol=1e-15)


def test_a_directed_edge_carries_the_first_nodes_model(read, caplog):
    graph = nx.DiGraph([(0, 1), (1, 2), (2, 0), (0, 2)])
    expected = [[1 / 2, 0, 1 / 2], [1 / 2, 1 / 2, 0], [1 / 3, 1 / 3, 1 / 3]]
    assert read(lambda path: nx.write_graphml(graph, path), "g.graphml").tolist() == expected
    assert "is directed" in caplog.text
    assert read(np.array(expected) > 0).tolist() == read(np.array(expected)).tolist() == expected
    assert not Topology(Config(clients=3, Q=1), read_graph("random", graph)).doubly_stochastic


@pytest.mark.parametrize("seed", range(8))
def test_rounded_matrices_become_doubly_stochastic_again(seed, read):
    exact = metropolis(nx.connected_watts_strogatz_graph(12, 4, 0.5, seed=seed))
    if seed % 2:
        exact = (exact + np.roll(np.eye(12), 1, 1)) / 2
    forms = [(table(exact, "{:.2f}"), 2e-2), (table(exact, "{:.3g}"), 1e-3), (exact.astype("f4"), 1e-7)]
    for content, error in forms:
        matrix = read(content)
        np.testing.assert_allclose(matrix, exact, atol=error)
        np.testing.assert_allclose([matrix.sum(0), matrix.sum(1)], 1, rtol=0, atol=1e-13)
        assert np.allclose(matrix, matrix.T, rtol=0, atol=1e-14) == (seed % 2 == 0)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1 2\n2 3\n7 8\n", r"disconnected.* 2 components are \{1, 2, 3\}, \{7, 8\}"),
        ("c d\nd e\na b\n", r"components are \{a, b\}, \{c, d, e\}"),
        ("a b\nc d\nd e\n", "line 1: 'a' and 'b' could be a header, or an edge"),
        ("lab1,lab2\nlab3,lab4\nlab4,lab10\n", "could be a header, or an edge"),
        ("no,hospital,partner\n1,Ames,Bonn\n2,Ames,Cork\n3,Ames,Doha\n4,Ames,Eton\n", "row numbers"),
        (np.eye(9), r"9 components are \{0\}, .* and 4 more"),
        (np.array([[1, 0], [0.5, 0.5]]), "not every node reaches every other"),
        (W * 0.9, "not a stochastic matrix.* sums to 0.9"),
        (table(W * 0.98, "{:.4f}"), "not a stochastic matrix"),
        (np.array([[0.5, 0.1], [0.5, 0.9]]), "transpose it"),
        (np.array([[1.5, -0.5], [-0.5, 1.5]]), "holds -0.5 for nodes 0 and 1"),
        (np.where(W == 0, np.nan, W), "holds nan for nodes 0 and 3"),
        ("0 2 3\n2 0 1\n3 1 0\n", "not a stochastic matrix"),
        (W[:3], "must be a square matrix"),
        (W.astype(complex), "real numbers"),
        (np.array([{}]), "not a .npy array of numbers"),
        (table(W[:3]), "3 rows of 4 numbers"),
        (table(W).replace("0.75", "x"), "line 4: 'x' is not a number"),
        ("# nothing\n", "holds no edges"),
        ("0 1 2\n1 2\n2 3\n3\n", "line 1: it has 3 values where most lines have 2"),
        ("0,1\n1,2\n2,\n2,3\n", "line 3"),
        ("0 1\n1 2\n2 0\nTotal 2\n", "line 4: 'Total' is not a number"),
        ("0 1\n1 2\n2 2.5\n", "line 3: 2.5 is not a node"),
        ("Ann Bo\nBo Cy\nCy ann\n", "'Ann' and 'ann' look like one"),
        ("0,1\n#REF!,2\n1,2\n", "line 2: #REF! is not a node"),
        ("source,target\n", "holds no edges"),
        *(
            (f"{header}\n", "could be a header with no edges")
            for header in ("hospital,partner", "node1 node2")
        ),
        ("Our network\na,b,km\n", "line 2: this line could be a header"),
        ("0 1 2\n1 2 0\n0 2 1\n2 3 1\n", "line 2: 0 could mean no edge, or be an edge's colour"),
        ("edge,a,b\n1,0,1\n2,1,2\n3,0,2\n4,2,3\n", "row numbers"),
        ("from to\n1 0 1\n2 1 2\n3 0 2\n4 2 3\n", "row numbers"),
        ("0 1\n1 2\n".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_refusals_name_the_file_and_the_cause(content, cause, read):
    with pytest.raises(InputError, match=f"topology: .*graph.*{cause}"):
        read(content)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("g.graphml", "not valid GraphML"),
        ("g.gml", "not valid GML"),
        ("g.npy", "not a .npy array"),
        ("g.xlsx", "Save the graph as"),
    ],
)
def test_files_that_are_not_what_their_name_says(name, cause, read):
    with pytest.raises(InputError, match=cause):
        read("0 1\n1 2\n", name)


def test_a_graph_that_is_missing_or_of_another_size():
    with pytest.raises(InputError, match="Did you mean ring"):
        read_graph("rign")
    with pytest.raises(InputError, match=r"train\(config, topology=\.\.\.\)"):
        read_graph(str(FROM_PYTHON))
    with pytest.raises(InputError, match="a networkx graph or a matrix"):
        read_graph("random", "ring")
    with pytest.raises(InputError, match="has 4 nodes, but the run has 5 clients"):
        Topology(Config(clients=5, Q=1), read_graph("random", GRAPH))


def test_the_fingerprint_is_of_the_matrix():
    config = Config(clients=4, Q=1)
    graphs = (GRAPH, nx.to_numpy_array(GRAPH), nx.path_graph(4))
    first, same, other = (
        Topology(config, read_graph(config.topology, graph)).fingerprint for graph in graphs
    )
    assert first == same != other
    assert Topology(config).fingerprint is None


def matrix_market(matrix, **options):
    mmwrite(stream := io.BytesIO(), matrix, **options)
    return stream.getvalue().decode()


ADJACENCY = nx.to_numpy_array(GRAPH)
PATTERN = "%%MatrixMarket matrix coordinate pattern symmetric\n% a comment\n4 4 4\n2 1\n3 2\n3 1\n4 3\n"
COLOURS = "%%MatrixMarket matrix coordinate integer symmetric\n4 4 5\n2 1 1\n3 2 {}\n3 1 2\n4 3 5\n3 1 -2\n"


@pytest.mark.parametrize(
    "text",
    [
        PATTERN,
        "\ufeff" + PATTERN[1:].replace("\n", " \r\n").rstrip("\r\n"),
        PATTERN.replace("symmetric", "general"),
        PATTERN.replace("4 4 4", "4 4 6") + "1 2\n3 3\n",
        matrix_market(csr_array(ADJACENCY), symmetry="general"),
        matrix_market(ADJACENCY.astype(int)),
        matrix_market(W),
        matrix_market(csr_array(W), symmetry="symmetric"),
    ],
)
def test_matrix_market(text, read, caplog):
    np.testing.assert_allclose(read(text, "graph.mtx"), W, atol=1e-15)
    assert not caplog.text


@pytest.mark.parametrize("form", [np.array, csr_array])
def test_matrix_market_weights_are_used_if_they_are_w_and_named_if_not(form, read, caplog):
    one_way = 0.75 * np.eye(4) + 0.25 * np.roll(np.eye(4), 1, 1)
    for given in ((W + np.eye(4)) / 2, one_way):
        np.testing.assert_allclose(read(matrix_market(form(given))), given, atol=1e-15)
    assert not caplog.text
    for weighted in (2 * ADJACENCY, ADJACENCY * np.add.outer(range(4), range(4)), np.eye(4) - W):
        caplog.clear()
        np.testing.assert_allclose(read(matrix_market(form(weighted))), W, atol=1e-15)
        assert "are not used" in caplog.text


def test_every_listed_colour_is_an_edge(read):
    np.testing.assert_allclose(read(COLOURS.format(3), "graph.mtx"), W, atol=1e-15)


def test_equal_weights_of_an_edge_list_are_not_dropped_in_silence(read, caplog):
    read("0 0 0.75\n0 1 0.25\n1 0 0.25\n1 1 0.75\n")
    assert "are not used" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (PATTERN.replace("4 4 4", "5 5 4"), r"disconnected.*\{5\}"),
        (PATTERN.replace("4 4 4", "4 4 5"), "not a valid Matrix Market file"),
        (PATTERN.replace("4 3", "9 3"), "not a valid Matrix Market file"),
        (PATTERN.replace("4 4 4", f"4 4 {10**12}"), "the limit is"),
        (PATTERN.replace("3 2", "3 2\0"), "line 5"),
        (PATTERN.replace("3 2", "3 2 0.5"), "line 5"),
        (matrix_market(csr_array(W)).replace(".", ","), "no entry of the kind 'coordinate real'"),
        (matrix_market(W).replace("real", "integer"), "no entry of the kind 'array integer'"),
        ("%%MatrixMarket matrix array real symmetric\n3 3\n1\n1\n1\n", "3 entries.* calls for 6"),
        (COLOURS.format(0), "nodes 3 and 2 with the value 0"),
        (matrix_market(W[:3]), "must be a square matrix"),
        (matrix_market(W * 1j), "real numbers"),
        (matrix_market(np.array([[0.5, 0.1], [0.5, 0.9]])), "transpose it"),
        (matrix_market(W - np.diag([0, 0, 0, 0.5])), "node 4 sums to 0.5"),
    ],
)
def test_matrix_market_refusals(text, cause, read):
    with pytest.raises(InputError, match=cause):
        read(text, "graph.mtx")


def gml(labels, edges=GRAPH.edges, header=""):
    nodes = [f"node [ id {node} {label} ]" for node, label in reversed(list(enumerate(labels)))]
    links = [f"edge [ source {u} target {v} ]" for u, v in edges]
    return "\n".join(['Creator "a graph [editor]"', "graph", "[", header, *nodes, *links, "]"])


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(nx.generate_gml(nx.relabel_nodes(nx.Graph([(3, 2), *GRAPH.edges]), lambda node: node + 8))),
        gml([""] * 4),
        gml([""] * 4, [*GRAPH.edges, (0, 1), (1, 0)]),
        gml([""] * 4, GRAPH.to_directed().edges, "directed 1"),
        gml(['label "None"', 'label "None"', 'label "B"', 'label "A"']),
        gml(
            [f'label "{name}"' for name in ("Zürich", "Oslo", "Bonn", "Ames")],
            [(3, 2), (2, 1), (3, 1), (1, 0)],
        ),
    ],
)
def test_gml(text, read):
    np.testing.assert_allclose(read(text, "graph.gml"), W, atol=1e-15)


NAMED = "Ames,Bonn\nBonn,Cork\nAmes,Cork\nCork,Doha\n"


@pytest.mark.parametrize(
    "header", ["hospital,partner", "Hospital A,Hospital B", "Klinik,Klinik", "x,y", "甲方,乙方"]
)
def test_any_header(header, read, caplog):
    for body in (table(GRAPH.edges), NAMED):
        np.testing.assert_allclose(read(f"Our network\n{header}\n{body}"), W, atol=1e-15)
    assert "line 2 of" in caplog.text and "taken as a header" in caplog.text
    np.testing.assert_allclose(read(f"{header},link\n" + NAMED.replace("\n", ",1\n")), W, atol=1e-15)


def test_a_first_edge_without_a_weight_is_no_header(read):
    text = "Doha,Cork,NA\nAmes,Bonn,1\nBonn,Cork,1\nAmes,Cork,1\n"
    np.testing.assert_allclose(read(text), W, atol=1e-15)


def test_a_node_in_two_unicode_forms_is_one_node(read, tmp_path):
    edges = [("a", "b"), ("b", "\xe7"), ("a", "c\u0327"), ("\xe7", "\xe9")]
    np.testing.assert_allclose(read(table(edges, "{}"), "re\u0301seau.csv"), W, atol=1e-15)
    np.testing.assert_allclose(read_graph(str(tmp_path / "r\xe9seau.csv")).toarray(), W, atol=1e-15)
    np.testing.assert_allclose(read_graph("random", nx.Graph(edges)).toarray(), W, atol=1e-15)
    matrix = ",a,b,\xe7,\xe9\na,0,1,1,0\nb,1,0,1,0\nc\u0327,1,1,0,1\ne\u0301,0,0,1,0\n"
    np.testing.assert_allclose(read(matrix), W, atol=1e-15)


def test_nodes_in_one_unicode_form_keep_the_order_of_stored_runs(read, caplog):
    np.testing.assert_allclose(read(NAMED.replace("Cork", "C\u0327ork")), W, atol=1e-15)
    assert "NFD" in caplog.text
