# From this folder: `python3 web_service.py`, or with no Python, `serving --pipeline config.yml`.
name: house
http_port: 9393
op:
  price:
    concurrency: 2
    timeout: 2000
    local_service_conf:
      model_config: ../uci_housing
