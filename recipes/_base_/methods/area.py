# The best assembly of AREA's parts on validation data; docs/area.md sets it beside the paper's.
method = dict(
    type="Assembled",
    extractor=dict(type="PGA", rank=8),
    aggregator=dict(type="ScoreResidual"),
    regularizers=dict(
        contrastive=dict(weight=1.0),
        intervention=dict(weight=0.8),  # section 6.3
        compression=dict(weight=1.0),
        replay=dict(weight=1.0),
    ),
    router=dict(type="Sinkhorn", prior=0.5),
    fit=dict(optimizer="adamw", lr=4e-4, batch_size=96, epochs=6, least_steps=100),
)
