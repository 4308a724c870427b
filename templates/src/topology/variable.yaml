- name: @2
  required: @3
  schema:
    openAPIV3Schema:
      #schema @1 @2
