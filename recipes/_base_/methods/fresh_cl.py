# The paper gives no learning rate, batch size or expert shape; docs/fresh_cl.md has the choice.
method = dict(
    type="Assembled",
    aggregator=dict(type="ETFMoE", experts=22, top_k=2, text_weight=2.0),
    regularizers=dict(dot_regression=dict(weight=1.0)),
    router=dict(type="TaskIdentifier"),
    fit=dict(optimizer="adamw", lr=1.5e-3, batch_size=256, steps=1000, epochs=100, warmup=100),
)
