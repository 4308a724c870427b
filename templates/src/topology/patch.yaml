- name: @2
  enabledIf: "{{ if .@2 }}true{{ end }}"
  definitions:
    - selector:
        #include select-@1.yaml
      jsonPatches:
        - {op: add, path: /spec/template/spec/@2, valueFrom: {variable: @2}}
