"""Index a folder of text files with LlamaIndex: python with_llamaindex.py FOLDER QUESTION"""

import os
import sys

from llama_index.core import SimpleDirectoryReader, VectorStoreIndex
from llama_index.embeddings.openai import OpenAIEmbedding

folder, question = sys.argv[1:]

embeddings = OpenAIEmbedding(
    model="text-embedding-3-small",
    api_base=os.environ.get("CARPOOL_URL", "http://127.0.0.1:8400") + "/v1",
    api_key=os.environ.get("CARPOOL_API_KEY", "unused"),
)

documents = SimpleDirectoryReader(folder).load_data()
for document in documents:
    # By default each chunk begins with its file's absolute path, so the same files in another
    # checkout would all be paid for again. The splitter also makes room for what the LLM sees.
    document.excluded_embed_metadata_keys.append("file_path")
    document.excluded_llm_metadata_keys.append("file_path")
index = VectorStoreIndex.from_documents(documents, embed_model=embeddings)

(best,) = index.as_retriever(similarity_top_k=1).retrieve(question)
print(f"Indexed {len(index.docstore.docs)} chunks. Best match: {best.metadata['file_name']}")
