<?xml version="1.0" ?>
<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">
<nvidia_smi_log>
  <attached_gpus>2</attached_gpus>
  <gpu id="00000000:1A:00.0">
    <product_name>Tesla T4</product_name>
    <uuid>GPU-00000000-0000-0000-0000-000000000001</uuid>
    <fb_memory_usage>
      <total>15360 MiB</total>
      <reserved>448 MiB</reserved>
      <used>1000 MiB</used>
      <free>13912 MiB</free>
    </fb_memory_usage>
  </gpu>
  <gpu id="00000000:1B:00.0">
    <product_name>NVIDIA GB10</product_name>
    <uuid>GPU-00000000-0000-0000-0000-000000000002</uuid>
    <fb_memory_usage>
      <total>N/A</total>
      <reserved>N/A</reserved>
      <used>N/A</used>
      <free>N/A</free>
    </fb_memory_usage>
  </gpu>
</nvidia_smi_log>
