# The paper's equations and section 6.1: an expert for each task, no replay, Eq. 16 as it stands.
_base_ = "cifar100_b0inc10.py"
method = dict(
    aggregator=dict(residual="task", scores="task"),
    regularizers=dict(
        contrastive=dict(among="task"),
        intervention=dict(weight=0.1),
        compression=dict(weight=0.3),
        replay=None,
    ),
    router=dict(form="printed", temperature=0.1, prior=0.0),
    fit=dict(optimizer="sgd", lr=0.05, batch_size=64, epochs=20, least_steps=0),
)
