"""Rewrite jars.txt for a Kafka release. For maintainers; needs Maven (`mvn`).

    python -m carpool.transport.broker.pin 4.4.0

Then set the same version in docker-compose.kafka.yml, and run the tests.
"""

import hashlib
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from .jars import PIN_FILE

# Kafka logs through SLF4J 1.7. Bound to Java's own logging, it starts sooner than with Log4j.
_POM = """<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>carpool</groupId><artifactId>pins</artifactId><version>0</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId>
      <version>{version}</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId><artifactId>slf4j-jdk14</artifactId><version>1.7.36</version>
    </dependency>
  </dependencies>
</project>
"""
# Log4j's core is optional to Kafka, and scala-reflect serves only macros, at compile time.
_UNUSED = "log4j-core,scala-reflect"


def pin(version: str) -> None:
    with TemporaryDirectory() as scratch:
        Path(scratch, "pom.xml").write_text(_POM.format(version=version))
        command = ["mvn", "--quiet", "--batch-mode", "--strict-checksums"]
        command += ["dependency:copy-dependencies", "-Dmdep.useRepositoryLayout=true"]
        command += ["-DoutputDirectory=jars", f"-DexcludeArtifactIds={_UNUSED}"]
        subprocess.run(command, cwd=scratch, check=True)
        root = Path(scratch, "jars")
        rows = sorted(_row(root, jar) for jar in root.rglob("*.jar"))
    header = (
        f"# Coordinates, bytes, SHA-256, by: python -m carpool.transport.broker.pin {version}\n"
    )
    PIN_FILE.write_text(header + "".join(rows))


def _row(root: Path, jar: Path) -> str:
    *group, artifact, version, _ = jar.relative_to(root).parts
    content = jar.read_bytes()
    coordinates = f"{'.'.join(group)}:{artifact}:{version}"
    return f"{coordinates} {len(content)} {hashlib.sha256(content).hexdigest()}\n"


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    pin(sys.argv[1])
