"""Training methods, one file each, and the kinds of data set that they train on.

Loading a recipe imports its method's file. So that this stays quick, no such file imports torch.
"""

BUILT_IN = {
    "drift": "driftline.methods.drift:Drift",
    "mdpo": "driftline.methods.mdpo:Mdpo",
    "mkto": "driftline.methods.mkto:Mkto",
    "dmpo": "driftline.methods.dmpo:Dmpo",
    "on_policy_sft": "driftline.methods.on_policy_sft:OnPolicySft",
    "sft": "driftline.methods.sft:Sft",
    "awr": "driftline.methods.awr:Awr",
    "rise": "driftline.methods.rise:Rise",
    "refuel": "driftline.methods.refuel:Refuel",
    "simpo": "driftline.methods.simpo:Simpo",
    "ipo": "driftline.methods.ipo:Ipo",
    "oapl": "driftline.methods.oapl:Oapl",
    "nft": "driftline.methods.nft:Nft",
    "mah_dpo": "driftline.methods.mah_dpo:MahDpo",
    "magnet": "driftline.methods.magnet:Magnet",
    "sweet_critic": "driftline.methods.sweet_rl:SweetCritic",
    "sweet_rl": "driftline.methods.sweet_rl:SweetRl",
}

COMPARED = ("drift", "mdpo", "mkto", "dmpo", "on_policy_sft")
"""What `compare` runs unless it is told otherwise."""
