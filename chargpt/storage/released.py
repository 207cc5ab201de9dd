"""The three files as they were released, by which a run knows that its code has been edited."""

RELEASED = {
    "model.py": "6df2dce43d8fab9020c112a41af5c895eebb9096d6b8f4afadf9f5e4f9034490",
    "train.py": "30e7f35724358b7a1aeeef82514e1e941d45366590e0e19f64089f048b57c036",
    "sample.py": "27ea5320ac115bf85b387f45b0c7143aaec1acdded980d9df51ca4e2a284313b",
}
