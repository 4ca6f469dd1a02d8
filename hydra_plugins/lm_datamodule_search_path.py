"""Lets any Hydra app use our `data` group. An app's own configs of the same name come first."""

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin


class LMDataModuleSearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append(provider="lm_datamodule", path="pkg://lm_datamodule_conf")
