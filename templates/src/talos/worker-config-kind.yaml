kind: TalosConfigTemplate
