# Jobs whose examples were recorded from each tool, into recorded/, by `python scripts/bench_import.py record`.
# Each is merged over its tool's `common` keys. `byte_level` is an instruction model with a chat template of its own, and
# `sentencepiece` a base model that starts each text with a token and a space.

axolotl:
  common: {base_model: byte_level, learning_rate: 1.0e-4, micro_batch_size: 1, gradient_accumulation_steps: 1, output_dir: out}
  alpaca: {datasets: &alpaca [{path: rows/alpaca.jsonl, type: alpaca}]}
  alpaca with a start token: {base_model: sentencepiece, datasets: *alpaca}
  alpaca and its inputs: {datasets: *alpaca, train_on_inputs: true}
  alpaca without long rows: {datasets: *alpaca, sequence_len: 70}
  alpaca with long rows cut: {datasets: *alpaca, sequence_len: 70, excess_length_strategy: truncate}
  alpaca without short rows: {datasets: *alpaca, min_sample_len: 60}
  alpaca in other styles:
    datasets:
      - {path: rows/alpaca.jsonl, type: "alpaca:phi"}
      - {path: rows/alpaca.jsonl, type: "alpaca:chatml"}
      - {path: rows/alpaca.jsonl, type: alpaca_chat}
      - {path: rows/alpaca.jsonl, type: alpaca_w_system.load_instruct}
  a format of its own:
    base_model: sentencepiece
    datasets:
      - path: rows/alpaca.jsonl
        type:
          field_system: persona
          field_instruction: instruction
          field_input: input
          field_output: output
          system_format: "<|system|>{system}\n"
          format: "<|user|>Task: {instruction} {{with}} {input}<|assistant|>"
          no_input_format: "<|user|>Task: {instruction}<|assistant|>"
  columns of its own:
    datasets:
      - path: rows/questions.jsonl
        type: {system_prompt: "Be brief. ", field_instruction: question, field_output: answer, no_input_format: "[INST] {instruction} [/INST]"}
  the model's template: {datasets: &chats [{path: rows/chats.jsonl, type: chat_template}]}
  long conversations: {datasets: *chats, sequence_len: 60}
  flags on turns: {datasets: [{path: rows/chats.jsonl, type: chat_template, message_field_training: weight}]}
  sharegpt beside messages:
    chat_template: chatml
    default_system_message: It is not used.
    datasets:
      - {path: rows/sharegpt.jsonl, type: chat_template, field_messages: conversations, message_property_mappings: {role: from, content: value}}
  speakers of its own:
    datasets:
      - path: rows/desk.jsonl
        type: chat_template
        field_messages: talk
        message_property_mappings: {role: who, content: says}
        roles: {user: [guest], assistant: [clerk], system: [rules]}
        drop_system_message: true
  llama3: {base_model: sentencepiece, datasets: *chats, chat_template: llama3, special_tokens: {eos_token: <|eot_id|>}}
  gemma3: {datasets: *chats, chat_template: gemma3, eot_tokens: [<end_of_turn>]}
  phi_3: {datasets: *chats, chat_template: phi_3, eot_tokens: [<|end|>]}
  phi_35: {datasets: *chats, chat_template: phi_35, eot_tokens: [<|end|>]}
  mistral_v1: {base_model: sentencepiece, datasets: [{path: rows/chats.jsonl, type: chat_template, split: "train[:2]"}], chat_template: mistral_v1}
  alpaca as a chat template: {datasets: *chats, chat_template: alpaca}
  a template of its own:
    datasets: *chats
    chat_template_jinja: "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
  a mixture with held-out sets:
    datasets:
      - {path: rows/alpaca.jsonl, type: alpaca, split: "train[:2]"}
      - {path: rows/chats.jsonl, type: chat_template}
      - {path: rows/texts.jsonl, type: completion}
    test_datasets:
      - {path: rows/questions.jsonl, split: train, type: {field_instruction: question, field_output: answer}}
      - {path: rows/alpaca.jsonl, split: "train[2:]", type: alpaca}
  raw text: {base_model: sentencepiece, sequence_len: 32, datasets: [{path: rows/texts.jsonl, type: completion, field: body}]}
  segments: {datasets: [{path: rows/segments.jsonl, type: input_output}]}
  tokenized rows: {datasets: [{path: rows/tokens.jsonl}]}
  pairs in chatml: {rl: dpo, datasets: [{path: rows/pairs.jsonl, split: train, type: chatml.intel}]}
  pairs in llama3: {base_model: sentencepiece, rl: dpo, datasets: [{path: rows/whole_pairs.jsonl, split: train, type: llama3.ultra}]}
  pairs of conversations:
    rl: dpo
    datasets: [{path: rows/chat_pairs.jsonl, split: train, type: chat_template.default, field_messages: prompt}]
  pairs in a format of their own:
    rl: dpo
    datasets:
      - path: rows/pairs.jsonl
        split: train
        type: {field_prompt: question, field_system: system, field_chosen: chosen, field_rejected: rejected, prompt_format: "{system} Q: {prompt}\nA:", chosen_format: " {chosen}", rejected_format: " {rejected}"}

llama-factory:
  common: {model_name_or_path: byte_level, stage: sft, do_train: true, dataset_dir: rows, dataset: sharegpt, output_dir: out}
  alpaca rows: {template: qwen, dataset: alpaca}
  history and system: {template: llama3, dataset: alpaca_with_history}
  held-out columns: {template: chatml, dataset: "alpaca,chats,desk", eval_dataset: questions, max_samples: 4}
  the model's template: {dataset: sharegpt}
  the last answer: {template: qwen, mask_history: true, default_system: Be kind.}
  the prompts too: {template: qwen, train_on_prompt: true}
  long rows: {template: chatml, dataset: "sharegpt,alpaca", cutoff_len: 40}
  reasoning: {template: qwen3, dataset: thoughts}
  reasoning in the last answer: {template: qwen3, dataset: thoughts, mask_history: true}
  no reasoning: {template: qwen3, enable_thinking: false}
  deepseekr1: {template: deepseekr1, dataset: thoughts}
  raw text: {stage: pt, dataset: texts, packing: false, cutoff_len: 32}
  pairs: {stage: dpo, template: qwen, dataset: pairs, cutoff_len: 80}
  pairs of conversations: {stage: dpo, template: qwen3, dataset: sharegpt_pairs}
  pairs for a reward model: {stage: rm, template: llama3, dataset: pairs}
  verdicts: {stage: kto, template: chatml, dataset: verdicts}
  alpaca: {template: alpaca}
  alpaca with a start token: {model_name_or_path: sentencepiece, template: alpaca}
  default: {template: default}
  deepseek: {template: deepseek}
  deepseek3: {template: deepseek3}
  gemma: {model_name_or_path: sentencepiece, template: gemma}
  granite3: {template: granite3}
  llama2: {model_name_or_path: sentencepiece, template: llama2}
  ministral: {template: ministral}
  mistral: {model_name_or_path: sentencepiece, template: mistral}
  phi: {model_name_or_path: sentencepiece, template: phi}
  phi4: {template: phi4}
  phi4_mini: {template: phi4_mini}
  smollm2: {template: smollm2}
  vicuna: {model_name_or_path: sentencepiece, template: vicuna}
  zephyr: {model_name_or_path: sentencepiece, template: zephyr}

trl:
  common: {model_name_or_path: byte_level, output_dir: out}
  conversations: {datasets: &trl_chats [{path: json, data_files: rows/chats.jsonl}]}
  long conversations: {datasets: *trl_chats, max_length: 50}
  chosen columns: {datasets: [{path: json, data_files: rows/alpaca.jsonl, columns: [output]}], dataset_text_field: output}
  the assistant alone: {datasets: *trl_chats, assistant_only_loss: true, chat_template_path: marked.jinja}
  completions: {datasets: &completions [{path: json, data_files: rows/completions.jsonl}], max_length: null}
  completions with a start token: {model_name_or_path: sentencepiece, datasets: *completions, eos_token: <|end|>}
  completions and their prompts: {datasets: *completions, completion_only_loss: false}
  completions of conversations: {datasets: [{path: json, data_files: rows/chat_completions.jsonl}]}
  raw text: {model_name_or_path: sentencepiece, datasets: [{path: json, data_files: rows/texts.jsonl}], dataset_text_field: body, max_length: 32}
  tokenized rows: {datasets: [{path: json, data_files: rows/tokens.jsonl}]}
  pairs of text: {beta: 0.1, datasets: [{path: json, data_files: rows/plain_pairs.jsonl}], max_length: 20}
  pairs of transcripts: {model_name_or_path: sentencepiece, beta: 0.1, datasets: [{path: json, data_files: rows/transcripts.jsonl}]}
  pairs of conversations: {beta: 0.1, datasets: [{path: json, data_files: rows/chat_pairs.jsonl}]}
  pairs that hold their prompt: {beta: 0.1, datasets: [{path: json, data_files: rows/implicit_pairs.jsonl}]}
