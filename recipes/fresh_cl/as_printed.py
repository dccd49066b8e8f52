# Gates stay free to pick experts that later tasks retrain, AlexNet names the task, and
# no text is read.
_base_ = "mtil_order1.py"
method = dict(
    aggregator=dict(explore=1.0, when_full="reuse", text_weight=0.0),
    router=dict(features="alexnet", rule="single"),
    fit=dict(epochs=None),
)
