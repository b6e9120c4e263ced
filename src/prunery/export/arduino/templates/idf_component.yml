version: "1.0.0"
description: "{{ about }}"
