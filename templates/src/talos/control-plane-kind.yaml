kind: TalosControlPlane
