"""PyTorch Geometric."""

import torch
import torch.nn.functional as F
from kit import mlp, program, train
from torch import nn
from torch_geometric import EdgeIndex
from torch_geometric import nn as gnn
from torch_geometric.utils.cross_entropy import sparse_cross_entropy

LIBRARIES = ["torch-geometric"]
NODES = 16


def classify_nodes(layer, edges=None):
    first, last = nn.Linear(4, 8), nn.Linear(8, 3)
    x, y = torch.randn(NODES, 4), torch.randint(3, (NODES,))
    edges = torch.randint(NODES, (2, 64)) if edges is None else edges
    train(
        [first, layer, last],
        lambda: F.cross_entropy(last(layer(first(x).relu().clone(), edges)), y),
    )


@program(
    each={
        "gcn": lambda: gnn.GCNConv(8, 8),
        "gat": lambda: gnn.GATv2Conv(8, 4, heads=2, dropout=0.2),
        "maximum": lambda: gnn.SAGEConv(8, 8, aggr="max"),
        "median": lambda: gnn.SAGEConv(8, 8, aggr="median"),
        "softmax": lambda: gnn.GENConv(8, 8, learn_t=True, norm=None),
        "transformer": lambda: gnn.TransformerConv(8, 4, heads=2),
    }
)
def layer(make):
    classify_nodes(make())


@program()
def sparse_product():
    edges = EdgeIndex(torch.randint(NODES, (2, 64)), sparse_size=(NODES, NODES)).sort_by("col")[0]
    classify_nodes(gnn.GraphConv(8, 8), edges)


@program()
def reversible():
    classify_nodes(gnn.GroupAddRev(gnn.SAGEConv(4, 4), num_groups=2))


def predict_links(links):
    model, x = mlp(4, 8, 6), torch.randn(3, 4)
    train(model, lambda: sparse_cross_entropy(model(x), torch.tensor(links)))


@program()
def sparse_labels():
    predict_links([[0, 0, 1, 2], [1, 2, 4, 5]])


@program(fault="wrong-backward")
def sparse_labels_with_a_repeat():
    predict_links([[0, 0, 1, 2], [1, 1, 4, 5]])
