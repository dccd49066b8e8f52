# LAMDA-CL/ICML2026-AREA with its CIFAR-100 settings: a shared residual, replay, hard routing.
_base_ = "cifar100_b0inc10.py"
dataset = dict(templates=["a good photo of a {}."])
method = dict(
    extractor=dict(rank=16),
    aggregator=dict(scores="task", init="random"),
    regularizers=dict(intervention=dict(weight=1.0), replay=dict(samples=200, rank=512, pooling=0)),
    router=dict(form="printed", rule="single", prior=0.0),
    fit=dict(
        optimizer="sgd",
        lr=0.03,
        weight_decay=0.01,
        batch_size=64,
        epochs=40,
        least_steps=0,
        schedule="constant",
        milestones=[15 / 40, 28 / 40],
    ),
)
