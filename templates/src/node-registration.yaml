nodeRegistration:
  name: "{{ ds.meta_data.local_hostname }}"
  kubeletExtraArgs:
    - name: provider-id
      value: "{{ ds.meta_data.provider_id }}"
