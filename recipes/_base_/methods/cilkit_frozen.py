method = dict(
    type="Assembled",
    extractor=dict(type="Layers"),
    aggregator=dict(type="Ridge"),
)
keep_checkpoints = "last"
