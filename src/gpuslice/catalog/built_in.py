"""The NVIDIA machines of four clouds, by their own specifications. Prices and regions move, so
there are none here.

A heading gives a GPU, named as SkyPilot does, and one card's MiB. Each line below it gives an
instance type, its cards, its vCPUs and its GiB of host memory. Google and Azure write GB for GiB.
"""

from fractions import Fraction
from functools import cache

from gpuslice.catalog.machines import Machine, tidy

_TABLES = {
    "aws": """
        T4 16384
            g4dn.xlarge 1 4 16
            g4dn.2xlarge 1 8 32
            g4dn.4xlarge 1 16 64
            g4dn.8xlarge 1 32 128
            g4dn.16xlarge 1 64 256
            g4dn.12xlarge 4 48 192
            g4dn.metal 8 96 384
        T4g 16384
            g5g.xlarge 1 4 8
            g5g.2xlarge 1 8 16
            g5g.4xlarge 1 16 32
            g5g.8xlarge 1 32 64
            g5g.16xlarge 2 64 128
            g5g.metal 2 64 128
        A10G 22888
            g5.xlarge 1 4 16
            g5.2xlarge 1 8 32
            g5.4xlarge 1 16 64
            g5.8xlarge 1 32 128
            g5.16xlarge 1 64 256
            g5.12xlarge 4 48 192
            g5.24xlarge 4 96 384
            g5.48xlarge 8 192 768
        L4 22888
            g6f.large 1/8 2 8
            g6f.xlarge 1/8 4 16
            g6f.2xlarge 1/4 8 32
            g6f.4xlarge 1/2 16 64
            gr6f.4xlarge 1/2 16 128
            g6.xlarge 1 4 16
            g6.2xlarge 1 8 32
            g6.4xlarge 1 16 64
            g6.8xlarge 1 32 128
            g6.16xlarge 1 64 256
            gr6.4xlarge 1 16 128
            gr6.8xlarge 1 32 256
            g6.12xlarge 4 48 192
            g6.24xlarge 4 96 384
            g6.48xlarge 8 192 768
        L40S 45776
            g6e.xlarge 1 4 32
            g6e.2xlarge 1 8 64
            g6e.4xlarge 1 16 128
            g6e.8xlarge 1 32 256
            g6e.16xlarge 1 64 512
            g6e.12xlarge 4 48 384
            g6e.24xlarge 4 96 768
            g6e.48xlarge 8 192 1536
        RTXPRO4500 32768
            g7.2xlarge 1 8 32
            g7.4xlarge 1 16 64
            g7.8xlarge 1 32 128
            g7.12xlarge 2 48 192
            g7.24xlarge 4 96 384
            g7.48xlarge 8 192 768
            g7.metal 8 192 768
        RTXPRO6000 98304
            g7e.2xlarge 1 8 64
            g7e.4xlarge 1 16 128
            g7e.8xlarge 1 32 256
            g7e.12xlarge 2 48 512
            g7e.24xlarge 4 96 1024
            g7e.48xlarge 8 192 2048
        V100-32GB 32768
            p3dn.24xlarge 8 96 768
        A100 40960
            p4d.24xlarge 8 96 1152
        A100-80GB 81920
            p4de.24xlarge 8 96 1152
        H100 81920
            p5.4xlarge 1 16 256
            p5.48xlarge 8 192 2048
        H200 144384
            p5e.48xlarge 8 192 2048
            p5en.48xlarge 8 192 2048
        B200 183359
            p6-b200.48xlarge 8 192 2048
        B300 275040
            p6-b300.48xlarge 8 192 4096
        Rubin 254688
            p7-rubin.48xlarge 8 192 3072
    """,
    "azure": """
        T4 16384
            Standard_NC4as_T4_v3 1 4 28
            Standard_NC8as_T4_v3 1 8 56
            Standard_NC16as_T4_v3 1 16 110
            Standard_NC64as_T4_v3 4 64 440
        A10 24576
            Standard_NV6ads_A10_v5 1/6 6 55
            Standard_NV12ads_A10_v5 1/3 12 110
            Standard_NV18ads_A10_v5 1/2 18 220
            Standard_NV36ads_A10_v5 1 36 440
            Standard_NV36adms_A10_v5 1 36 880
            Standard_NV72ads_A10_v5 2 72 880
        V100-32GB 32768
            Standard_ND40rs_v2 8 40 672
        A100 40960
            Standard_ND96asr_v4 8 96 900
        A100-80GB 81920
            Standard_NC24ads_A100_v4 1 24 220
            Standard_NC48ads_A100_v4 2 48 440
            Standard_NC96ads_A100_v4 4 96 880
            Standard_ND96amsr_A100_v4 8 96 1900
        H100 96256
            Standard_NC40ads_H100_v5 1 40 320
            Standard_NCC40ads_H100_v5 1 40 320
            Standard_NC80adis_H100_v5 2 80 640
        H100 81920
            Standard_ND96isr_H100_v5 8 96 1900
        H200 144384
            Standard_ND96isr_H200_v5 8 96 1850
    """,
    "gcp": """
        L4 24576
            g2-standard-4 1 4 16
            g2-standard-8 1 8 32
            g2-standard-12 1 12 48
            g2-standard-16 1 16 64
            g2-standard-32 1 32 128
            g2-standard-24 2 24 96
            g2-standard-48 4 48 192
            g2-standard-96 8 96 384
        RTXPRO6000 98304
            g4-standard-6 1/8 6 22
            g4-standard-12 1/4 12 45
            g4-standard-24 1/2 24 90
            g4-standard-48 1 48 180
            g4-standard-96 2 96 360
            g4-standard-192 4 192 720
            g4-standard-384 8 384 1440
        A100 40960
            a2-highgpu-1g 1 12 85
            a2-highgpu-2g 2 24 170
            a2-highgpu-4g 4 48 340
            a2-highgpu-8g 8 96 680
            a2-megagpu-16g 16 96 1360
        A100-80GB 81920
            a2-ultragpu-1g 1 12 170
            a2-ultragpu-2g 2 24 340
            a2-ultragpu-4g 4 48 680
            a2-ultragpu-8g 8 96 1360
        H100 81920
            a3-highgpu-1g 1 26 234
            a3-highgpu-2g 2 52 468
            a3-highgpu-4g 4 104 936
            a3-highgpu-8g 8 208 1872
            a3-edgegpu-8g 8 208 1872
        H100-MEGA 81920
            a3-megagpu-8g 8 208 1872
        H200 144384
            a3-ultragpu-8g 8 224 2952
        B200 184320
            a4-highgpu-8g 8 224 3968
        GB200 190464
            a4x-highgpu-4g 4 140 884
    """,
    "lambda": """
        V100 16384
            gpu_8x_v100 8 92 448
            gpu_8x_v100_n 8 88 448
        RTX6000 24576
            gpu_1x_rtx6000 1 14 46
        A10 24576
            gpu_1x_a10 1 30 200
        A6000 49152
            gpu_1x_a6000 1 14 100
            gpu_2x_a6000 2 28 200
            gpu_4x_a6000 4 56 400
        A100 40960
            gpu_1x_a100 1 30 200
            gpu_1x_a100_sxm4 1 30 200
            gpu_2x_a100 2 60 400
            gpu_4x_a100 4 120 800
            gpu_8x_a100 8 124 1800
        A100-80GB 81920
            gpu_8x_a100_80gb_sxm4 8 240 1800
        H100 81920
            gpu_1x_h100_pcie 1 26 200
            gpu_1x_h100_sxm5 1 26 225
            gpu_2x_h100_sxm5 2 52 450
            gpu_4x_h100_sxm5 4 104 900
            gpu_8x_h100_sxm5 8 208 1800
        GH200 98304
            gpu_1x_gh200 1 64 432
        B200 184320
            gpu_1x_b200_sxm6 1 26 360
            gpu_2x_b200_sxm6 2 52 720
            gpu_4x_b200_sxm6 4 104 1440
            gpu_8x_b200_sxm6 8 208 2900
    """,
}
CLOUDS = tuple(_TABLES)


@cache
def built_in(cloud: str) -> dict[str, Machine]:
    """A cloud's built-in machines, by instance type."""
    machines = {}
    gpu, card_mib = "", 0
    for line in _TABLES.get(cloud, "").splitlines():
        match line.split():
            case [gpu, size]:
                card_mib = int(size)
            case [name, count, vcpus, host_gib]:
                cards = Fraction(count)
                memory, host = min(card_mib, int(card_mib * cards)), 1024 * int(host_gib)
                machines[name] = Machine(
                    gpu, tidy(float(cards)), cloud, name, memory, int(vcpus), host
                )
    return machines
