# Put PP-OCRv4's two models, as Paddle folders, and the recogniser's dictionary.txt in the working directory.
http_port: 9999
rpc_port: 18090
worker_num: 20
dag:
  retry: 1
  tracer:
    interval_s: 10
op:
  det:
    concurrency: 2
    local_service_conf:
      model_config: ocr_det_model
      device_type: 0
  rec:
    concurrency: 2
    timeout: -1
    local_service_conf:
      model_config: ocr_rec_model
      device_type: 0
