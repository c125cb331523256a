"""Answer more prompts than there are slots. Each slot takes the next prompt as it comes free."""

import jspec

llm = jspec.LLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_num_seqs=4)
countries = ["France", "Japan", "Kenya", "Peru", "Canada", "Egypt", "India", "Norway", "Chile"]
chats = [[{"role": "user", "content": f"What is the capital of {x}?"}] for x in countries]

for answer in llm.chat(chats, jspec.SamplingParams(temperature=0, max_tokens=32)):
    print(f"{answer.stats.mean_acceptance_length:.2f}  {answer.text}")
