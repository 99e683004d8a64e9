"""A new QGIS profile with the plugin installed from its zip, for running qgis_process."""

import os
import shutil
import subprocess
from pathlib import Path

from build_zip import build_zip


class QgisProfile:
    def __init__(self, config_directory: Path) -> None:
        config_path = str(config_directory.resolve())
        self.environment = {**os.environ, "QGIS_CUSTOM_CONFIG_PATH": config_path}
        self.directory = config_directory / "profiles" / "default"
        zip_path = config_directory / "siupan.zip"
        build_zip(zip_path)
        shutil.unpack_archive(zip_path, self.directory / "python" / "plugins")
        command = ["qgis_process", "plugins", "enable", "siupan"]
        subprocess.run(command, env=self.environment, check=True, capture_output=True)

    def start_algorithm(self, algorithm_id: str, **parameters: object) -> "subprocess.Popen[str]":
        arguments = [f"{name}={value}" for name, value in parameters.items()]
        return subprocess.Popen(
            ["qgis_process", "--json", "run", algorithm_id, "--", *arguments],
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run_algorithm(
        self, algorithm_id: str, **parameters: object
    ) -> "subprocess.CompletedProcess[str]":
        process = self.start_algorithm(algorithm_id, **parameters)
        stdout, stderr = process.communicate()
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
