"""The three files as they were released, by which a run knows that its code has been edited."""

RELEASED = {
    "model.py": "6df2dce43d8fab9020c112a41af5c895eebb9096d6b8f4afadf9f5e4f9034490",
    "train.py": "81630c0e9602340ecf2d78429a3c874cf38f60731fe55315481f04d12a72ce3a",
    "sample.py": "3c95ba03161be7ad54f7645764de945bbc24240fad12c0098e430efd8fa261c1",
}
EARLIER = {  # those of 0.2.0, which its runs have kept
    "4ed2ea27b1eaaa83da2236e98bbcbcd71209a4217686a03e831e3a15257652ac",
    "c95729df88393f8d81edb53b4d201f67d4524d4b1a85c6c777e483be516c3b25",
    "27ea5320ac115bf85b387f45b0c7143aaec1acdded980d9df51ca4e2a284313b",
}
